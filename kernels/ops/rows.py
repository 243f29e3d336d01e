"""Small ops on whole rows."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.builder import CaseBuilder
from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.operand import Operand
from xrun.kernels.ops.experts import Route
from xrun.kernels.routing import Routing


@dataclass(frozen=True, kw_only=True)
class Activate(Op):
    """out = silu(gate) × up. The two share a row stride."""

    gate: Tensor  # [rows, padded width]
    up: Tensor
    out: Operand

    def twin(self) -> None:
        self.out.write(F.silu(self.gate) * self.up)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        sizes = {"stride": self.gate.stride(0), "blocks": self.out.blocks}
        yield Launch(config.kernel("activate"), self.out.rows, vars(self) | sizes)

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        gate, up = build.normal(3, 2, 352).mul_(30).unbind(1)
        return cls(gate=gate, up=up, out=build.output_operand(3, 352, rounded=True))


@dataclass(frozen=True, kw_only=True)
class Reorder(Op):
    """out[:, i] = x[:, order[i]], or zero where order[i] is negative."""

    x: Tensor
    order: Tensor  # int32 [experts, padded width]
    out: Operand
    routing: Routing | None = None  # as in Matmul
    sources: Tensor | None = None

    def twin(self) -> None:
        for expert, places in self.routing or [(0, slice(0, self.out.rows))]:
            x = self.x[places] if self.sources is None else self.x[self.sources[places].long()]
            order = self.order[expert].long()
            self.out.narrow(places.start, len(x)).write(torch.where(order < 0, 0, x[:, order]))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        arguments = {name: getattr(self, name) for name in ("x", "order", "sources", "out")}
        arguments["experts"] = self.routing.experts if self.routing else None
        sizes = {"stride": self.x.stride(0), "blocks": self.out.blocks}
        yield Launch(config.kernel("reorder"), self.out.rows, arguments | sizes)

    @classmethod
    def case(cls, build: CaseBuilder, routed: bool = False) -> Self:
        routing = Route.routing_case(build) if routed else None
        return cls(
            x=build.normal(38, 64),
            order=build.integers(-1, 50, 5, 352),
            out=build.output_operand(routing.pairs if routing else 38, 352, rounded=not routed),
            routing=routing,
            sources=routing.sources if routing else None,
        )

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, routed=self.routing is not None)

    @classmethod
    def all_cases(cls) -> Cases:
        yield from (partial(cls.case, routed=routed) for routed in (False, True))


@dataclass(frozen=True, kw_only=True)
class Gather(Op):
    """out[i] = x[rows[i]]"""

    x: Tensor
    rows: Tensor | None = None  # int32; by default, all in order
    out: Operand

    def twin(self) -> None:
        self.out.write(self.x if self.rows is None else self.x[self.rows.long()])

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        sizes = {"stride": self.x.stride(0), "blocks": self.out.blocks}
        yield Launch(config.kernel("gather"), self.out.rows, vars(self) | sizes)

    @classmethod
    def case(cls, build: CaseBuilder, picks: bool = True) -> Self:
        out = build.output_operand(4 if picks else 9, 352, rounded=True)
        return cls(x=build.normal(9, 352), rows=build.integers(0, 9, 4) if picks else None, out=out)

    @classmethod
    def all_cases(cls) -> Cases:
        return (partial(cls.case, picks=picks) for picks in (True, False))
