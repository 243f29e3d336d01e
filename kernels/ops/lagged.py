"""Ops that read a row's predecessors. The other side of `Lagged` is sycl/lagged.hpp."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.spans import Spans
from xrun.kernels.op import Argument, Cases, Launch, Op, Work
from xrun.kernels.runtime.kernel import LANES
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CHUNKS, CaseBuilder


class Lagged(NamedTuple):
    x: Tensor  # [rows, width]
    rings: Tensor  # [slots, ring, width]: earlier steps' last rows, each at its index modulo ring
    first_position: int = 0  # which has the index 0

    @property
    def arguments(self) -> dict[str, Argument]:
        _, ring_size, width = self.rings.shape
        return self._asdict() | {"stride": self.x.stride(0), "ring_size": ring_size, "width": width}

    def window(self, slot: int, start: int, rows: slice, reach: int) -> Tensor:
        """A span's rows after this many earlier ones, which are zeros before the first."""
        index, ring = start - self.first_position, self.rings[slot]
        earlier = ring[[at % len(ring) for at in range(max(index - reach, 0), index)]]
        return F.pad(torch.cat([earlier, self.x[rows]]), (0, 0, reach - len(earlier), 0))

    @classmethod
    def sample(cls, build: CaseBuilder, first: int, width: int, ring: int) -> tuple[Self, Spans]:
        spans = build.spans([(start + first, count) for start, count in CHUNKS])
        x = build.normal(spans.rows, width + 32)[:, :width]
        return cls(x, build.normal(len(CHUNKS), ring, width), first), spans


@dataclass(frozen=True, kw_only=True)
class Remember(Op):
    """Copies each span's last rows to its ring. It follows the ops that read the ring."""

    lagged: Lagged
    spans: Spans

    def reference(self) -> None:
        (x, rings, first), size = self.lagged, self.lagged.rings.shape[1]
        for slot, start, rows in self.spans:
            for row in range(rows.start, rows.stop)[-size:]:
                rings[slot, (start - first + row - rows.start) % size] = x[row]

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        groups, arguments = len(self.spans) * self.lagged.rings.shape[1], self.lagged.arguments
        yield Launch(config.kernel("remember"), groups, arguments | {"spans": self.spans.table})

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        lagged, spans = Lagged.sample(build, 1, 160, 7)
        build.watch("the rings", lambda: lagged.rings)
        return cls(lagged=lagged, spans=spans)


@dataclass(frozen=True, kw_only=True)
class DilatedConvolve(Op):
    """out += silu(a causal depthwise convolution)"""

    lagged: Lagged
    weight: Tensor  # [taps, width]
    dilation: int
    spans: Spans
    out: Tensor

    def reference(self) -> None:
        reach = (len(self.weight) - 1) * self.dilation
        for slot, start, rows in self.spans:
            taps = self.lagged.window(slot, start, rows, reach).unfold(0, reach + 1, 1)
            self.out[rows] += F.silu((taps[..., :: self.dilation] * self.weight.T).sum(2))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        (taps, width), rows = self.weight.shape, self.spans.rows
        splits = min(divide_up(config.groups, rows), divide_up(width, config.parts * LANES))
        own: dict[str, Argument] = {
            "weight": self.weight,
            "out": self.out,
            "dilation": self.dilation,
            "splits": splits,
        }
        arguments = self.lagged.arguments | self.spans.arguments | own
        yield Launch(config.kernel("dilated_convolve", kTaps=taps), rows * splits, arguments)

    @classmethod
    def case(cls, build: CaseBuilder, taps: int = 4) -> Self:
        lagged, spans = Lagged.sample(build, 0, 288, 3 * taps)
        out = build.normal(spans.rows, 288)
        build.watch("the output", lambda: out)
        return cls(lagged=lagged, weight=build.normal(taps, 288), dilation=3, spans=spans, out=out)

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, taps=len(self.weight))


@dataclass(frozen=True, kw_only=True)
class RecentTokens(Op):
    """out[row, lag] = the token that many places before the row's, or -1."""

    tokens: Tensor  # int32 [rows]
    histories: Tensor  # int32 [slots, context]
    spans: Spans
    out: Tensor  # int32 [rows, lags]

    def reference(self) -> None:
        reach = self.out.fill_(-1).shape[1] - 1
        for slot, start, rows in self.spans:
            earlier = self.histories[slot, max(start - reach, 0) : start]
            tokens = F.pad(
                torch.cat([earlier, self.tokens[rows]]), (reach - len(earlier), 0), value=-1
            )
            self.out[rows] = tokens.unfold(0, reach + 1, 1).flip(1)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        tensors = {name: getattr(self, name) for name in ("tokens", "histories", "out")}
        sizes = {"history_stride": self.histories.stride(0), "count": self.out.shape[1]}
        arguments = tensors | self.spans.arguments | sizes
        yield Launch(config.one_part_kernel("recent_tokens"), len(self.out), arguments)

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        spans = build.spans(((1, 5), *CHUNKS))
        return cls(
            tokens=build.integers(0, 999, spans.rows),
            histories=build.integers(0, 999, len(spans), 70),
            spans=spans,
            out=build.integer_output(spans.rows, 3),
        )
