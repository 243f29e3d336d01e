from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import MANY_ROWS, KernelConfig
from xrun.kernels.layouts.operand import BLOCK, Operand, divide_up, round_up
from xrun.kernels.layouts.packed import FLOATS, PANEL, TABLES, Format, PackedWeight
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.op import Cases, HostCall, Launch, Op, Variant, Work
from xrun.kernels.ops.activations import ACTIVATIONS
from xrun.kernels.ops.experts import Route
from xrun.kernels.runtime.kernel import Constant
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import FORMATS, GGUF_FORMATS, CaseBuilder

_TWIN_WEIGHTS = 1 << 21  # the reference expands this many weights at a time
_TILE_WEIGHTS = 1 << 26
_CASE_DTYPES = {"float32": "float32", "float16": "float16", "e5m2": "float16"}
_DPAS_ROWS = 16
_LOCAL_BYTES = 1 << 16
_GROUP_BYTES = 1 << 18  # a work-group's rows stay within a core's cache

# How many of a GPU's sub-groups share an inner sum: many for few panels, and few for a short sum.
KSplit = Literal["usual", "wide", "narrow"]


@dataclass(frozen=True, kw_only=True)
class Matmul(Op):
    """out = x Wᵀ + bias. Integer weights meet the rounded x, if there is one.

    With a routing, the weight is a stack of experts, and `out` has a row for each pair.
    """

    weight: PackedWeight
    x: Operand
    out: Operand
    bias: Tensor | None = None  # [panels * PANEL]
    gated: bool = False  # Panels alternate between gate and up, which `activation` joins.
    activation: str = "Silu"
    routing: Routing | None = None
    sources: Tensor | None = None  # each pair's row of x, unless x too has a row for each
    prompt_rows: int = 0  # in the step. Only many of those repay expanding the weights.
    dtype: str = "float32"
    split: KSplit | None = None  # for a case, in place of what its small size would give

    def reference(self) -> None:
        x = self.x.rounded() if self.weight.format.is_integer else self.x.values
        x = x.float()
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
        return ACTIVATIONS[self.activation](gate, up).flatten(1)

    @property
    def rounded(self) -> bool:
        return self.weight.format.is_integer and self.x.codes is not None

    @property
    def fits_16_bits(self) -> bool:
        return self.dtype != "float32" and self.weight.format.kind in (self.dtype, "e4m3", "e5m2")

    @property
    def _gating(self) -> dict[str, Constant]:
        return {"kGated": self.gated, "Gate": self.activation if self.gated else "Silu"}

    def variants(self) -> tuple[Variant, ...]:
        return _VARIANTS

    def _split(self) -> KSplit:
        blocks = self.weight.width // BLOCK
        if self.routing:
            return self.split or ("narrow" if blocks <= 32 else "usual")
        return self.split or ("wide" if self.weight.panels <= 64 <= blocks else "usual")

    def _held_rows(self, config: KernelConfig, unit: str) -> int:
        """Some formats leave too few registers for all the rows that a GPU could hold."""
        format = self.weight.format
        if self.rounded:
            is_tight = format.offsets and format.subgroup == 16
        else:
            is_tight = format.kind in TABLES or (format.zeros and config.parts > 1)
        if unit == "dpas":
            return _DPAS_ROWS // 2 if is_tight else _DPAS_ROWS
        return min(config.rows, 4 if is_tight else _DPAS_ROWS)

    def lower(self, config: KernelConfig, workspace: Workspace, unit: str = "plain") -> Work:
        weight, rows, routing, rounded = self.weight, self.x.rows, self.routing, self.rounded
        experts, sides = routing.expert_count if routing else 1, 2 if self.gated else 1
        panels = weight.panels // experts // sides
        held = self._held_rows(config, unit)
        if config.parts > 1:
            parts = {"usual": config.parts, "wide": 32, "narrow": 2}[self._split()]
            fitting = _LOCAL_BYTES // (sides * held * PANEL * 4)
            config, group_rows = replace(config, parts=min(parts, fitting)), held
        else:
            fitting = _GROUP_BYTES // (weight.width * (1 if rounded else 4))
            group_rows = round_up(divide_up(rows, divide_up(rows, max(fitting, 1))), held)
        kernel = config.kernel(
            "matmul",
            **weight.format.constants,
            kRounded=rounded,
            kByteDots=unit == "dp4a",
            Matrix=("int8" if rounded else self.dtype) if unit == "dpas" else "void",
            kEmulated=config.emulates_dpas and unit == "dpas",
            **self._gating,
            kRows=held,
            kTiles=config.tiles,
            kPages=config.prefetch_pages,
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
        weight, rows, dense = self.weight, self.x.rows, self.dtype
        take = partial(workspace.take, dtype=FLOATS[dense])
        if (x := self.x.values).dtype != FLOATS[dense]:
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
                config.kernel("matmul_epilogue", Dense=dense, **self._gating),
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
        **more: Any,
    ) -> Self:
        weight = build.weight(format, 6 * PANEL, columns)
        return cls(
            weight=weight,
            x=build.input_operand(rows, columns, rounded),
            out=build.output_operand(rows, (3 if gated else 6) * PANEL, rounded and gated),
            bias=build.normal(6 * PANEL) if rows % 2 else None,
            gated=gated,
            prompt_rows=rows * prefill,
            **more,
        )

    @classmethod
    def expert_case(
        cls, build: CaseBuilder, format: Format, rounded: bool, gated: bool, **more: Any
    ) -> Self:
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
            bias=build.normal(5 * 4 * PANEL).mul_(4),  # Some reach past a clamp.
            gated=gated,
            routing=routing,
            sources=routing.sources if gated else None,
            **more,
        )

    def cases(self, config: KernelConfig, counts: Sequence[int] = ()) -> Cases:
        """Each count of rows may have a body of its own."""
        alike: dict[str, Any] = {"format": self.weight.format, "rounded": self.rounded}
        alike |= {"gated": self.gated, "dtype": self.dtype, "split": self._split()}
        alike |= {"activation": self.activation} if self.gated else {}
        if self.routing:
            yield partial(self.expert_case, **alike)
            return
        for rows in counts or (*range(1, config.rows + 1), 19):
            yield partial(self.case, **alike, rows=rows, prefill=rows >= config.torch_rows)
        # Only in a long sum does each part meet several blocks, and a second group.
        yield partial(
            self.case, **alike, rows=rows + 1, prefill=rows >= config.torch_rows, columns=4300
        )

    @classmethod
    def all_cases(cls) -> Cases:
        for format in FORMATS:
            for rounded in {format.is_integer, format.is_integer and not format.zeros}:
                dtype = _CASE_DTYPES.get(format.kind, "bfloat16")
                case = partial(cls.case, format=format, rounded=rounded, dtype=dtype)
                experts = partial(cls.expert_case, format=format, rounded=rounded, dtype=dtype)
                for rows in (1, 2, 3, 4, 5, 7, 19, MANY_ROWS + 3):
                    yield partial(case, gated=False, rows=rows)
                yield partial(experts, gated=False)
                yield partial(case, gated=False, rows=MANY_ROWS + 3, prefill=False)
                yield partial(case, gated=False, rows=13, columns=20)
                yield partial(case, gated=False, rows=37, columns=8200)
                if rounded or format.kind == "bfloat16":
                    yield from (partial(case, gated=True, rows=x) for x in (1, 18, MANY_ROWS + 3))
                    yield partial(experts, gated=True)
        for format in GGUF_FORMATS:  # Only their inner loops differ from the others'.
            case = partial(cls.case, format=format, gated=False, dtype="bfloat16", columns=700)
            yield from (partial(case, rounded=True, rows=x) for x in (1, 19, MANY_ROWS + 3))
            yield partial(case, rounded=False, rows=3)
            yield partial(
                cls.expert_case, format=format, rounded=True, gated=False, dtype="bfloat16"
            )
        plain: dict[str, Any] = {"format": FORMATS[2], "rounded": False, "dtype": "bfloat16"}
        yield partial(cls.case, **plain, gated=True, rows=MANY_ROWS + 3, activation="Gelu")
        yield partial(cls.expert_case, **plain, gated=True, activation="Clamped")
        for rows in (1, 19):
            yield partial(
                cls.case,
                format=Format("bfloat16"),
                rounded=False,
                gated=False,
                rows=rows,
                columns=2100,
                dtype="bfloat16",
            )


def _on_matrix_units(op: Matmul, config: KernelConfig) -> bool:
    rows = len(op.routing.places) if op.routing else op.x.rows
    return 0 < config.dpas_rows <= rows


def _dpas_cases(op: Matmul, config: KernelConfig) -> Cases:
    return op.cases(config, (config.dpas_rows, config.dpas_rows + 8, config.dpas_rows + 32))


_VARIANTS = (
    Variant(
        "torch",
        Matmul.through_torch,
        lambda op, config: op.cases(config, [config.torch_rows + 3]),
        lambda op, config: 0 < config.torch_rows <= op.prompt_rows and not op.routing,
        dense=True,
        through_torch=True,
    ),
    Variant(
        "dpas",
        partial(Matmul.lower, unit="dpas"),
        _dpas_cases,
        lambda op, config: op.rounded and _on_matrix_units(op, config),
    ),
    Variant(
        "dpas",
        partial(Matmul.lower, unit="dpas"),
        _dpas_cases,
        lambda op, config: op.fits_16_bits and _on_matrix_units(op, config),
        dense=True,
    ),
    Variant(
        "dp4a",
        partial(Matmul.lower, unit="dp4a"),
        Matmul.cases,
        lambda op, config: op.rounded and config.dialect != "vector",
    ),
    Variant("plain", Matmul.lower, Matmul.cases),
)
