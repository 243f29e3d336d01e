"""Small ops on whole rows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Op, Work
from xrun.kernels.operand import Operand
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


@dataclass(frozen=True, kw_only=True)
class Gather(Op):
    """out[i] = x[rows[i]]"""

    x: Tensor
    rows: Tensor  # int32
    out: Operand

    def twin(self) -> None:
        self.out.write(self.x[self.rows.long()])

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        sizes = {"stride": self.x.stride(0), "blocks": self.out.blocks}
        yield Launch(config.kernel("gather"), self.out.rows, vars(self) | sizes)
