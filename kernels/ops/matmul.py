from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Work
from xrun.kernels.operand import Operand, divide_up, round_up
from xrun.kernels.packed import PANEL, PackedWeight
from xrun.kernels.shape import Shape

_TWIN_WEIGHTS = 1 << 21  # the twin expands this many weights at a time
_GROUP_BYTES = 1 << 18  # a work-group's rows stay within a core's cache


@dataclass(frozen=True, kw_only=True)
class Matmul:
    """out = x Wᵀ + bias. Integer weights meet the rounded x, if there is one."""

    weight: PackedWeight
    x: Operand
    out: Operand
    bias: Tensor | None = None  # [panels * PANEL]
    gated: bool = False  # Panels alternate between gate and up, and out = silu(gate) × up.

    def twin(self) -> None:
        x = self.x.rounded() if self.weight.format.is_integer else self.x.values
        step = divide_up(_TWIN_WEIGHTS, PANEL * self.weight.width)
        tiles = (self.weight[at : at + step] for at in range(0, self.weight.panels, step))
        out = torch.cat([x @ tile.dequantize().T for tile in tiles], 1)
        if self.bias is not None:
            out += self.bias
        if self.gated:
            gate, up = out.unflatten(1, (-1, 2, PANEL)).unbind(2)
            out = (F.silu(gate) * up).flatten(1)
        self.out.write(out)

    def lower(self, shape: Shape, workspace: Workspace) -> Work:
        weight, rows = self.weight, self.x.rows
        rounded = weight.format.is_integer and self.x.codes is not None
        panels = weight.panels // (2 if self.gated else 1)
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
            panels * divide_up(rows, group_rows),
            {
                **weight.arguments,
                "bias": self.bias,
                "x": self.x,
                "out": self.out,
                "rows": rows,
                "group_rows": group_rows,
                "panels": panels,
            },
            weight.nbytes,
        )
