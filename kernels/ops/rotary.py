from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Op, Work
from xrun.kernels.pages import Pages
from xrun.kernels.spans import Spans


@dataclass(frozen=True, kw_only=True)
class Angles(Op):
    """The cosines and sines that every layer's rotary shares."""

    positions: Tensor  # int32 [rows, axes]
    frequencies: Tensor  # [channels]
    axis_of: Tensor  # int32 [channels]: the axis of position that turns each channel
    gain: float
    out: Tensor  # [rows, 2, channels]

    def twin(self) -> None:
        angles = self.positions[:, self.axis_of.long()] * self.frequencies
        self.out.copy_(torch.stack([angles.cos(), angles.sin()], 1) * self.gain)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, axes = self.positions.shape
        sizes = {"axes": axes, "channels": len(self.frequencies)}
        yield Launch(config.one_part_kernel("angles"), rows, vars(self) | sizes)


@dataclass(frozen=True, kw_only=True)
class Rotary(Op):
    """Norms and rotates q and k, hands on q, and stores k and v. The three share a row stride."""

    q: Tensor  # [rows, heads, head size]
    k: Tensor  # [rows, KV heads, head size]
    v: Tensor
    q_norm: Tensor | None  # [head size]
    k_norm: Tensor | None
    epsilon: float
    norm_after: bool = False
    angles: Tensor  # [rows, 2, channels]; a head's later channels do not turn
    spans: Spans
    pages: Pages
    queries: Tensor  # out: [rows, heads, padded head size]

    def twin(self) -> None:
        q, k = self._turn(self.q, self.q_norm), self._turn(self.k, self.k_norm)
        for slot, start, rows in self.spans:
            self.queries[rows] = F.pad(q[rows], (0, self.queries.shape[2] - q.shape[2]))
            self.pages.write(slot, start, k[rows], self.v[rows])

    def _turn(self, x: Tensor, weight: Tensor | None) -> Tensor:
        def normed(x: Tensor) -> Tensor:
            return x if weight is None else F.rms_norm(x, weight.shape, weight, self.epsilon)

        x = x if self.norm_after else normed(x)
        cosines, sines = self.angles[:, None].unbind(2)
        turning, rest = x.tensor_split([cosines.shape[-1]], -1)
        low, high = turning.chunk(2, -1)
        x = torch.cat([turning * cosines + torch.cat([-high, low], -1) * sines, rest], -1)
        return normed(x) if self.norm_after else x

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, heads, _ = self.q.shape
        kernel = config.one_part_kernel(
            "rotary",
            **self.pages.constants,
            kRotary=self.angles.shape[2],
            kNormAfter=self.norm_after,
        )
        tensors = ("q", "k", "v", "q_norm", "k_norm", "angles", "queries")
        yield Launch(
            kernel,
            rows * (heads + self.pages.heads),
            {
                **{name: getattr(self, name) for name in tensors},
                **self.spans.arguments,
                **self.pages.arguments,
                "stride": self.q.stride(0),
                "q_stride": self.q.stride(1),
                "heads": heads,
                "epsilon": self.epsilon,
            },
        )
