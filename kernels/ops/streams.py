"""A residual of several streams, which lie side by side in each row."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import Operand, divide_up
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder


@dataclass(frozen=True, kw_only=True)
class StreamNorm(Op):
    """Each stream += 2 sigmoid(its gate) × update, then out = rmsnorm(each stream) × weight."""

    streams: Tensor  # [rows, count × width]
    update: Tensor | None  # [rows, width]
    gates: Tensor | None  # [rows, count]
    weight: Tensor  # [count × width]
    out: Operand
    count: int
    epsilon: float
    begins: bool = False  # whether the streams count as zero

    def reference(self) -> None:
        streams = self.streams.unflatten(1, (self.count, -1))
        if self.begins:
            streams.zero_()
        if self.update is not None:
            gains = 1 if self.gates is None else 2 * self.gates.sigmoid()[..., None]
            streams += self.update[:, None] * gains
        mean = streams.square().mean(2, keepdim=True)
        factor = torch.rsqrt(mean + self.epsilon) + (mean - mean)  # as in Norm
        self.out.write((streams * factor).flatten(1) * self.weight)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        stride = 0 if self.gates is None else self.gates.stride(0)
        sizes = {"blocks": self.out.blocks // self.count, "gate_stride": stride}
        yield Launch(
            config.wide_kernel("stream_norm"), self.out.rows * self.count, vars(self) | sizes
        )

    @classmethod
    def case(cls, build: CaseBuilder, update: bool, gates: bool, begins: bool = False) -> Self:
        streams = (build.allocate if begins else lambda size: build.normal(*size))((2, 3 * 1120))
        build.watch("the streams", lambda: streams)
        return cls(
            streams=streams,
            update=build.normal(2, 1120) if update else None,
            gates=build.normal(2, 32)[:, :3] if gates else None,
            weight=build.normal(3 * 1120),
            out=build.output_operand(2, 3 * 1120, rounded=True),
            count=3,
            epsilon=0.01,
            begins=begins,
        )

    @classmethod
    def all_cases(cls) -> Cases:
        yield from (partial(cls.case, update=each, gates=each) for each in (False, True))
        yield partial(cls.case, update=True, gates=False, begins=True)


@dataclass(frozen=True, kw_only=True)
class MixStreams(Op):
    """out = the sum over the streams of sigmoid(gates) × x"""

    x: Tensor  # [rows, count × width]
    gates: Tensor
    out: Operand

    @property
    def count(self) -> int:
        return self.x.shape[1] // self.out.values.shape[1]

    def reference(self) -> None:
        self.out.write((self.gates.sigmoid() * self.x).unflatten(1, (self.count, -1)).sum(1))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, blocks = self.out.rows, self.out.blocks
        splits = divide_up(blocks, config.parts) if config.dialect == "subgroup" else 1
        kernel = config.kernel("mix_streams", kStreams=self.count)
        yield Launch(kernel, rows * splits, vars(self) | {"blocks": blocks, "splits": splits})

    @classmethod
    def case(cls, build: CaseBuilder, count: int = 4) -> Self:
        x, gates = build.normal(2, 3, count * 352)
        return cls(x=x, gates=gates, out=build.output_operand(3, 352, rounded=True))

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, count=self.count)


@dataclass(frozen=True, kw_only=True)
class InjectValue(Op):
    """Each stream takes the value as far as its query agrees with its normed key.

    `out` is what it took, normed.
    """

    streams: Tensor  # [rows, count × width]
    queries: Tensor
    keys: Tensor  # It shares its row stride with the value.
    value: Tensor  # [rows, width]
    key_norm: Tensor  # [count × width]
    out_norm: Tensor
    epsilon: float
    out: Tensor

    def reference(self) -> None:
        width = self.value.shape[1]

        def normed(x: Tensor, weight: Tensor) -> Tensor:
            return (
                F.rms_norm(x.unflatten(1, (-1, width)), (width,), eps=self.epsilon).flatten(1)
                * weight
            )

        products = (normed(self.keys, self.key_norm) * self.queries).unflatten(1, (-1, width))
        agreement = products.sum(2, keepdim=True) * width**-0.5
        gates = (agreement.abs().clamp(min=1e-6).sqrt() * agreement.sign()).sigmoid()
        taken = (gates * self.value[:, None]).flatten(1)
        self.streams.add_(taken)
        self.out.copy_(normed(taken, self.out_norm))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, width = self.value.shape
        count = self.streams.shape[1] // width
        sizes = {"count": count, "width": width, "stride": self.keys.stride(0)}
        yield Launch(config.wide_kernel("inject_value"), rows * count, vars(self) | sizes)

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        streams, queries = build.normal(2, 5, 3 * 608)
        keys, value = build.normal(5, 4 * 608).tensor_split([3 * 608], 1)
        build.watch("the streams", lambda: streams)
        return cls(
            streams=streams,
            queries=queries,
            keys=keys,
            value=value,
            key_norm=build.normal(3 * 608),
            out_norm=build.normal(3 * 608),
            epsilon=0.01,
            out=build.output(5, 3 * 608),
        )
