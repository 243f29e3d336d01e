"""Gated DeltaNet. What a sequence has at length n lies at place n, modulo the size, of a ring."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Op, Work
from xrun.kernels.operand import Operand, divide_up
from xrun.kernels.spans import Spans


@dataclass(frozen=True, kw_only=True)
class Convolve(Op):
    """A causal depthwise convolution and SiLU. Then q and k get unit length, and q its scale."""

    x: Tensor  # [rows, channels]: q, k, v
    weight: Tensor  # [taps, channels]
    spans: Spans
    rings: Tensor  # [slots, ring, channels]: the last rows of x
    key_heads: int
    key_size: int
    out: Tensor  # [rows, channels]

    def twin(self) -> None:
        taps, size = len(self.weight), self.rings.shape[1]
        for slot, start, rows in self.spans:
            x, ring = self.x[rows], self.rings[slot]
            earlier = ring[[position % size for position in range(max(start - taps + 1, 0), start)]]
            padded = F.pad(torch.cat([earlier, x]), (0, 0, taps - 1 - len(earlier), 0))
            out = F.silu((padded.unfold(0, taps, 1) * self.weight.T).sum(2))
            qk = out[:, : 2 * self.key_heads * self.key_size].view(len(x), 2, -1, self.key_size)
            qk *= torch.rsqrt(qk.square().sum(3, keepdim=True) + 1e-6)
            qk[:, 0] *= self.key_size**-0.5
            self.out[rows] = out
            for row in range(max(len(x) - size, 0), len(x)):
                ring[(start + row) % size] = x[row]

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        taps, channels = self.weight.shape
        yield Launch(
            config.kernel("convolve", kKey=self.key_size, kTaps=taps),
            len(self.spans) * divide_up(channels, self.key_size),
            {
                **{name: getattr(self, name) for name in ("x", "weight", "rings", "out")},
                "spans": self.spans.table,
                "stride": self.x.stride(0),
                "channels": channels,
                "key_heads": self.key_heads,
                "ring_size": self.rings.shape[1],
            },
        )


@dataclass(frozen=True, kw_only=True)
class Delta(Op):
    """The gated delta rule, then rmsnorm × silu(z) for each head. z, a and b share a row stride."""

    mixed: Tensor  # [rows, channels], from Convolve
    z: Tensor  # [rows, heads × value size]
    a: Tensor  # [rows, heads]
    b: Tensor
    a_log: Tensor  # [heads]
    dt_bias: Tensor
    norm: Tensor  # [value size]
    epsilon: float
    key_heads: int
    spans: Spans
    states: Tensor  # [slots, ring, heads, value size, key size]
    out: Operand

    def twin(self) -> None:
        _, size, heads, value_size, key_size = self.states.shape
        qk, v = self.mixed.tensor_split([2 * self.key_heads * key_size], 1)
        qk = qk.unflatten(1, (2, -1, key_size, 1)).repeat_interleave(heads // self.key_heads, 2)
        v = v.unflatten(1, (heads, value_size, 1))
        decay = (-self.a_log.exp() * F.softplus(self.a + self.dt_bias)).exp()[..., None, None]
        beta, out = self.b.sigmoid()[..., None, None], torch.zeros_like(v)
        for slot, start, rows in self.spans:
            ring = self.states[slot]
            state = ring[start % size] if start else torch.zeros_like(ring[0])
            for length, row in enumerate(range(rows.start, rows.stop), start + 1):
                q, k = qk[row]
                state = state * decay[row]
                state = state + beta[row] * (v[row] - state @ k) * k.mT
                out[row] = state @ q
                ring[length % size] = state
        normed = F.rms_norm(out[..., 0], (value_size,), self.norm, self.epsilon)
        gated = normed.flatten(1) * F.silu(self.z)
        for _, _, rows in self.spans:
            self.out.narrow(rows.start, len(gated[rows])).write(gated[rows])

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        _, size, heads, value_size, key_size = self.states.shape
        names = ("mixed", "z", "a", "b", "a_log", "dt_bias", "norm", "states", "out", "epsilon")
        yield Launch(
            config.wide_kernel("delta", kKey=key_size, kValue=value_size, kColumns=config.tiles),
            len(self.spans) * heads,
            {
                **{name: getattr(self, name) for name in names},
                "spans": self.spans.table,
                "scratch": workspace.take("delta", self.out.rows, heads, value_size + 2),
                "stride": self.z.stride(0),
                "key_heads": self.key_heads,
                "heads": heads,
                "ring_size": size,
            },
        )
