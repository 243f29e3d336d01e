from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.builder import FORMATS, CaseBuilder
from xrun.kernels.config import MANY_ROWS, KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Cases, HostCall, Launch, Op, Variant, Work
from xrun.kernels.operand import Operand, divide_up, round_up
from xrun.kernels.ops.experts import Route
from xrun.kernels.packed import FLOATS, PANEL, Format, PackedWeight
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

    @classmethod
    def case(
        cls,
        build: CaseBuilder,
        format: Format,
        rounded: bool,
        gated: bool,
        rows: int,
        columns: int = 333,
        prefill: bool = True,
    ) -> Self:
        weight = build.weight(format, 6 * PANEL, columns)
        return cls(
            weight=weight,
            x=build.input_operand(rows, columns, rounded),
            out=build.output_operand(rows, (3 if gated else 6) * PANEL, rounded and gated),
            bias=build.normal(6 * PANEL) if rows % 2 else None,
            gated=gated,
            prompt_rows=rows * prefill,
        )

    @classmethod
    def expert_case(cls, build: CaseBuilder, format: Format, rounded: bool, gated: bool) -> Self:
        """The runs have every length from 1 to 9, and then a long one."""
        counts = torch.tensor([*range(1, 10), 37])
        firsts, pairs = counts.cumsum(0) - counts, int(counts.sum())
        runs = torch.stack([torch.arange(len(counts)) * 2 % 5, firsts, counts], 1)
        routing = replace(
            Route.routing_case(build),
            sources=build.integers(0, 38, pairs),
            runs=build.hold(F.pad(runs, (0, 0, 0, 2)).int()),
        )
        return cls(
            weight=build.weight(format, 5 * 4 * PANEL, 333),
            x=build.input_operand(38 if gated else routing.pairs, 333, rounded),
            out=build.output_operand(routing.pairs, (2 if gated else 4) * PANEL, rounded=False),
            bias=build.normal(5 * 4 * PANEL),
            gated=gated,
            routing=routing,
            sources=routing.sources if gated else None,
        )

    def cases(self, config: KernelConfig, counts: Sequence[int] = ()) -> Cases:
        """Each count of rows may have a body of its own."""
        format, rounded, gated = self.weight.format, self.rounded, self.gated
        if self.routing:
            yield partial(self.expert_case, format=format, rounded=rounded, gated=gated)
            return
        for rows in counts or (*range(1, config.rows + 1), 19):
            yield partial(self.case, format=format, rounded=rounded, gated=gated, rows=rows)

    @classmethod
    def all_cases(cls) -> Cases:
        for format in FORMATS:
            for rounded in {format.is_integer, format.is_integer and not format.zeros}:
                case = partial(cls.case, format=format, rounded=rounded)
                for rows in (1, 2, 3, 4, 5, 7, 19, MANY_ROWS + 3):
                    yield partial(case, gated=False, rows=rows)
                yield partial(cls.expert_case, format=format, rounded=rounded, gated=False)
                yield partial(case, gated=False, rows=MANY_ROWS + 3, prefill=False)
                yield partial(case, gated=False, rows=13, columns=20)
                yield partial(case, gated=False, rows=37, columns=8200)
                if rounded or format.kind == "bfloat16":
                    yield from (partial(case, gated=True, rows=x) for x in (1, 18, MANY_ROWS + 3))
                    yield partial(cls.expert_case, format=format, rounded=rounded, gated=True)


_VARIANTS = (
    Variant(
        "torch",
        Matmul.through_torch,
        partial(Matmul.cases, counts=[MANY_ROWS + 3]),
        lambda op, config: config.matrix_units and op.prompt_rows >= MANY_ROWS and not op.routing,
        through_torch=True,
    ),
    Variant(
        "dp4a",
        partial(Matmul.lower, byte_dots=True),
        Matmul.cases,
        lambda op, config: op.rounded and config.dialect != "vector",
    ),
    Variant("plain", Matmul.lower, Matmul.cases),
)
