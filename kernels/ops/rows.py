"""Small ops on whole rows."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import BLOCK, Operand, divide_up
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.op import Argument, Cases, Launch, Op, Work
from xrun.kernels.ops.activations import ACTIVATIONS
from xrun.kernels.ops.experts import Route
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder


@dataclass(frozen=True, kw_only=True)
class Activate(Op):
    """out = activation(gate, up)"""

    gate: Tensor  # [rows, padded width]
    up: Tensor
    out: Operand
    activation: str = "Silu"

    def reference(self) -> None:
        self.out.write(ACTIVATIONS[self.activation](self.gate, self.up))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        arguments: dict[str, Argument] = {"gate": self.gate, "up": self.up, "out": self.out}
        arguments |= {"gate_stride": self.gate.stride(0), "up_stride": self.up.stride(0)}
        yield Launch(
            config.kernel("activate", Gate=self.activation),
            self.out.rows,
            arguments | {"blocks": self.out.blocks},
        )

    @classmethod
    def case(cls, build: CaseBuilder, activation: str = "Silu") -> Self:
        gate, up = build.normal(3, 2, 352).mul_(9)[:, 1], build.normal(3, 352).mul_(9)
        out = build.output_operand(3, 352, rounded=True)
        return cls(gate=gate, up=up, out=out, activation=activation)

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, activation=self.activation)

    @classmethod
    def all_cases(cls) -> Cases:
        return (partial(cls.case, activation=each) for each in ACTIVATIONS)


@dataclass(frozen=True, kw_only=True)
class SoftCap(Op):
    """x = cap × tanh(x / cap), where x is finite."""

    x: Tensor  # whole blocks, with no gap between its rows
    cap: float

    def reference(self) -> None:
        self.x.copy_(self.cap * (self.x / self.cap).tanh() + (self.x - self.x))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        blocks = self.x.numel() // BLOCK
        run = divide_up(blocks, 4 * config.groups * config.parts)
        groups = divide_up(blocks, run * config.parts)
        yield Launch(config.kernel("soft_cap"), groups, vars(self) | {"blocks": blocks, "run": run})

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        x = build.normal(7, 1301 * BLOCK).mul_(40)
        build.watch("the output", lambda: x)
        return cls(x=x, cap=30.0)


@dataclass(frozen=True, kw_only=True)
class Reorder(Op):
    """out[:, i] = x[:, order[i]], or zero where order[i] is negative."""

    x: Tensor
    order: Tensor  # int32 [experts, padded width]
    out: Operand
    routing: Routing | None = None  # as in Matmul
    sources: Tensor | None = None

    def reference(self) -> None:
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

    def reference(self) -> None:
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
