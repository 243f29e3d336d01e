from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Work
from xrun.kernels.operand import Operand, divide_up, round_up
from xrun.kernels.packed import PANEL, PackedWeight
from xrun.kernels.routing import Routing
from xrun.kernels.shape import Shape

_TWIN_WEIGHTS = 1 << 21  # the twin expands this many weights at a time
_GROUP_BYTES = 1 << 18  # a work-group's rows stay within a core's cache


@dataclass(frozen=True, kw_only=True)
class Matmul:
    """out = x Wᵀ + bias. Integer weights meet the rounded x, if there is one.

    With a routing, the weight is a stack of experts, and `out` has a row for each pair.
    """

    weight: PackedWeight
    x: Operand
    out: Operand
    bias: Tensor | None = None  # [panels * PANEL]
    gated: bool = False  # Panels alternate between gate and up, and out = silu(gate) × up.
    routing: Routing | None = None
    sources: Tensor | None = None  # each pair's row of x, unless x too has a row for each

    def twin(self) -> None:
        x = self.x.rounded() if self.weight.format.is_integer else self.x.values
        if self.routing is None:
            self.out.write(self._product(x, slice(0, self.weight.panels)))
            return
        each = self.weight.panels // self.routing.expert_count
        for expert, places in self.routing:
            rows = x[places] if self.sources is None else x[self.sources[places].long()]
            product = self._product(rows, slice(expert * each, (expert + 1) * each))
            self.out.narrow(places.start, len(rows)).write(product)

    def _product(self, x: Tensor, panels: slice) -> Tensor:
        weight, step = self.weight[panels], divide_up(_TWIN_WEIGHTS, PANEL * self.weight.width)
        tiles = (weight[at : at + step] for at in range(0, weight.panels, step))
        out = torch.cat([x @ tile.dequantize().T for tile in tiles], 1)
        if self.bias is not None:
            out += self.bias.view(-1, PANEL)[panels].flatten()
        if not self.gated:
            return out
        gate, up = out.view(len(x), -1, 2, PANEL).unbind(2)
        return (F.silu(gate) * up).flatten(1)

    def lower(self, shape: Shape, workspace: Workspace) -> Work:
        weight, rows, routing = self.weight, self.x.rows, self.routing
        rounded = weight.format.is_integer and self.x.codes is not None
        experts = routing.expert_count if routing else 1
        panels = weight.panels // experts // (2 if self.gated else 1)
        fitting = _GROUP_BYTES // (weight.width * (1 if rounded else 4))
        group_rows = round_up(divide_up(rows, divide_up(rows, max(fitting, 1))), shape.rows)
        kernel = shape.kernel(
            "matmul",
            **weight.format.constants,
            kRounded=rounded,
            kGated=self.gated,
            kRows=shape.rows,
            kTiles=shape.tiles,
        )
        yield Launch(
            kernel,
            panels * (len(routing.runs) if routing else divide_up(rows, group_rows)),
            {
                **weight.arguments,
                "bias": self.bias,
                "runs": routing.runs if routing else None,
                "sources": self.sources,
                "x": self.x,
                "out": self.out,
                "rows": rows,
                "group_rows": group_rows,
                "panels": panels,
            },
            weight.nbytes // experts * (len(routing.runs) if routing else 1),
        )
