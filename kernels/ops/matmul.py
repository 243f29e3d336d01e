from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import MANY_ROWS, KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import HostCall, Launch, Op, Variant, Work
from xrun.kernels.operand import Operand, divide_up, round_up
from xrun.kernels.packed import FLOATS, PANEL, PackedWeight
from xrun.kernels.routing import Routing

_TWIN_WEIGHTS = 1 << 21  # the twin expands this many weights at a time
_TILE_WEIGHTS = 1 << 25
_GROUP_BYTES = 1 << 18  # a work-group's rows stay within a core's cache


@dataclass(frozen=True, kw_only=True)
class Matmul(Op):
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
    prompt_rows: int = 0  # in the step. Only many of those repay expanding the weights.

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

    @property
    def rounded(self) -> bool:
        return self.weight.format.is_integer and self.x.codes is not None

    def variants(self) -> tuple[Variant, ...]:
        return _VARIANTS

    def lower(self, config: KernelConfig, workspace: Workspace, byte_dots: bool = False) -> Work:
        weight, rows, routing, rounded = self.weight, self.x.rows, self.routing, self.rounded
        experts = routing.expert_count if routing else 1
        panels = weight.panels // experts // (2 if self.gated else 1)
        fitting = _GROUP_BYTES // (weight.width * (1 if rounded else 4))
        group_rows = round_up(divide_up(rows, divide_up(rows, max(fitting, 1))), config.rows)
        kernel = config.kernel(
            "matmul",
            **weight.format.constants,
            kRounded=rounded,
            kByteDots=byte_dots,
            kGated=self.gated,
            kRows=config.rows,
            kTiles=config.tiles,
        )
        size = f"{weight.panels // experts * PANEL}×{weight.width}"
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
            round(weight.nbytes * (routing.share_read if routing else 1)),
            f"{weight.format.kind} {size}{' experts' * bool(routing)}",
        )

    def through_torch(self, config: KernelConfig, workspace: Workspace) -> Work:
        """Expands a tile at a time for torch's matmul, which reaches the matrix units."""
        weight, rows, dense = self.weight, self.x.rows, workspace.dtype
        take = partial(workspace.take, dtype=FLOATS[dense])
        x = take("dense input", rows, weight.width)
        yield HostCall("convert", partial(x.copy_, self.x.values))
        step = 2 * divide_up(_TILE_WEIGHTS, 2 * PANEL * weight.width)
        for first in range(0, weight.panels, step):
            tile = weight[first : first + step]
            expanded = take("dense weight", weight.width, tile.panels * PANEL)
            product = take("dense product", rows, tile.panels * PANEL)
            yield Launch(
                config.wide_kernel("dequantize", **weight.format.constants, Dense=dense),
                tile.panels,
                {**tile.arguments, "out": expanded, "panels": tile.panels},
                tile.nbytes,
            )
            yield HostCall("torch matmul", partial(torch.mm, x, expanded, out=product))
            places = {"panels": tile.panels, "first_panel": first}
            yield Launch(
                config.kernel("matmul_epilogue", Dense=dense, kGated=self.gated),
                rows,
                {"product": product, "bias": self.bias, "out": self.out, **places},
            )


_VARIANTS = (
    Variant(
        "torch",
        Matmul.through_torch,
        lambda op, config: config.matrix_units and op.prompt_rows >= MANY_ROWS and not op.routing,
        through_torch=True,
    ),
    Variant(
        "dp4a",
        partial(Matmul.lower, byte_dots=True),
        lambda op, config: op.rounded and config.dialect != "vector",
    ),
    Variant("plain", Matmul.lower),
)
