"""Matmuls on packed weights, for dense layers and for experts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.config import MANY_ROWS, KernelConfig
from xrun.kernels.layouts.operand import BLOCK, Operand, divide_up, round_up
from xrun.kernels.layouts.packed import FLOATS, PANEL, TABLES, Format, PackedWeight
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.op import Cases, HostCall, Op, Variant, Work
from xrun.kernels.ops.activations import ACTIVATIONS
from xrun.kernels.ops.experts import Route
from xrun.kernels.runtime.kernel import Constant
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import FORMATS, GGUF_FORMATS, CaseBuilder

_REFERENCE_WEIGHTS = 1 << 21  # The torch reference dequantizes this many weights at a time.
_TILE_WEIGHTS = 1 << 26  # This many weights are dequantized for each call of torch's matmul.
_CASE_DTYPES = {"float32": "float32", "float16": "float16", "e5m2": "float16"}
_DPAS_ROWS = 16  # the most input rows that a DPAS matmul holds in registers
_LOCAL_BYTES = 1 << 16  # the most shared local memory that a GPU work-group may use
_GROUP_BYTES = 1 << 18  # the most input bytes per CPU work-group, so they fit the core's cache

# How a GPU matmul splits K: among many sub-groups if it has few outputs ("wide"), or among few if K
# is short ("narrow").
KSplit = Literal["usual", "wide", "narrow"]


class Matmul(Op):
    """out = x Wᵀ + bias. With integer weights, x's int8 quantization is used if x has one.

    With a routing, the weight is a stack of experts, and `out` has a row for each (row, expert).
    """

    weight: PackedWeight
    x: Operand
    out: Operand
    bias: Tensor | None = None  # [panels * PANEL]
    # Whether 32-row weight panels alternate between gate and up, which `activation` combines.
    gated: bool = False
    activation: str = "Silu"
    routing: Routing | None = None
    # The row of x for each row of `out`; None if both are in the same order.
    sources: Tensor | None = None
    prompt_rows: int = 0  # the step's prefill rows; torch's matmul pays off only for many
    dtype: str = "float32"
    # Overrides split-K, so that a small test case uses the same kernel as a large matmul.
    split: KSplit | None = None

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
        weight, step = self.weight[panels], divide_up(_REFERENCE_WEIGHTS, PANEL * self.weight.width)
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

    def variants(self, config: KernelConfig) -> Iterator[Variant]:
        cases, least = partial(self._cases, config), config.dpas_rows
        if 0 < config.torch_rows <= self.prompt_rows and not self.routing:
            torch_cases = partial(cases, [config.torch_rows + 3])
            yield Variant("torch", Matmul.through_torch, torch_cases, self.dtype)
        rows = len(self.routing.places) if self.routing else self.x.rows
        if 0 < least <= rows and (self.rounded or self.fits_16_bits):
            dpas_cases = partial(cases, [least, least + 8, least + 32])
            rounds_to = None if self.rounded else self.dtype
            yield Variant("dpas", partial(Matmul.lower, unit="dpas"), dpas_cases, rounds_to)
        if self.rounded and config.simd != "vector":
            yield Variant("dp4a", partial(Matmul.lower, unit="dp4a"), cases)
        yield Variant("plain", Matmul.lower, cases)

    def _split(self) -> KSplit:
        blocks = self.weight.width // BLOCK
        if self.routing:
            return self.split or ("narrow" if blocks <= 32 else "usual")
        return self.split or ("wide" if self.weight.panels <= 64 <= blocks else "usual")

    def _held_rows(self, config: KernelConfig, unit: str) -> int:
        """How many input rows the kernel keeps in registers; fewer for costly weight formats."""
        format = self.weight.format
        if self.rounded:
            is_tight = format.offsets and format.subblock == 16
        else:
            is_tight = format.kind in TABLES or (format.zeros and config.subgroups > 1)
        if unit == "dpas":
            return _DPAS_ROWS // 2 if is_tight else _DPAS_ROWS
        return min(config.rows, 4 if is_tight else _DPAS_ROWS)

    def lower(self, config: KernelConfig, workspace: Workspace, unit: str = "plain") -> Work:
        weight, rows, routing, rounded = self.weight, self.x.rows, self.routing, self.rounded
        experts, sides = routing.expert_count if routing else 1, 2 if self.gated else 1
        panels = weight.panels // experts // sides
        held = self._held_rows(config, unit)
        subgroups, group_rows = config.subgroups, held
        if subgroups > 1:
            wanted = {"usual": subgroups, "wide": 32, "narrow": 2}[self._split()]
            subgroups = min(wanted, _LOCAL_BYTES // (sides * held * PANEL * 4))
        else:
            fitting = _GROUP_BYTES // (weight.width * (1 if rounded else 4))
            group_rows = round_up(divide_up(rows, divide_up(rows, max(fitting, 1))), held)
        kernel = config.kernel(
            "matmul",
            subgroups,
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
        groups = panels * (len(routing.runs) if routing else divide_up(rows, group_rows))
        sizes = {"rows": rows, "group_rows": group_rows, "panels": panels}
        runs = routing.runs if routing else None
        launch = self.launch(kernel, groups, weight, runs=runs, **sizes)
        detail = f"{weight.format.kind} {weight.panels // experts * PANEL}×{weight.width}"
        yield launch._replace(
            weight_bytes=round(weight.nbytes * (routing.share_read if routing else 1)),
            detail=f"{detail} experts" if routing else detail,
        )

    def through_torch(self, config: KernelConfig, workspace: Workspace) -> Work:
        """Dequantize the weight a tile at a time, and multiply each tile with torch's matmul."""
        weight, rows, dense = self.weight, self.x.rows, self.dtype
        take = partial(workspace.take, dtype=FLOATS[dense])
        x = self.x.values
        if x.dtype != FLOATS[dense]:
            x = take("dense input", rows, weight.width)
            yield HostCall("convert", partial(x.copy_, self.x.values))
        step = 2 * divide_up(_TILE_WEIGHTS, 2 * PANEL * weight.width)
        for first in range(0, weight.panels, step):
            tile = weight[first : first + step]
            expanded = take("dense weight", weight.width, tile.panels * PANEL)
            product = take("dense product", rows, tile.panels * PANEL)
            kernel = config.wide_kernel("dequantize", **weight.format.constants, Dense=dense)
            launch = self.launch(kernel, tile.panels, tile, out=expanded, panels=tile.panels)
            yield launch._replace(weight_bytes=tile.nbytes)
            yield HostCall("torch matmul", partial(torch.mm, x, expanded, out=product))
            kernel = config.kernel("matmul_epilogue", Dense=dense, **self._gating)
            yield self.launch(kernel, rows, product=product, panels=tile.panels, first_panel=first)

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
            prompt_rows=rows if prefill else 0,
            **more,
        )

    @classmethod
    def expert_case(
        cls, build: CaseBuilder, format: Format, rounded: bool, gated: bool, **more: Any
    ) -> Self:
        """A test case for MoE matmuls, in which an expert gets 1 to 9 rows, or 37."""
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
            # The bias is large enough to reach the limit of gpt-oss's clamped activation.
            bias=build.normal(5 * 4 * PANEL).mul_(4),
            gated=gated,
            routing=routing,
            sources=routing.sources if gated else None,
            **more,
        )

    def _cases(self, config: KernelConfig, counts: Sequence[int] = ()) -> Cases:
        """A test case for each number of input rows, as the kernel may have a loop for each."""
        alike: dict[str, Any] = {"format": self.weight.format, "rounded": self.rounded}
        alike |= {"gated": self.gated, "dtype": self.dtype, "split": self._split()}
        if self.gated:
            alike["activation"] = self.activation
        if self.routing:
            yield partial(self.expert_case, **alike)
            return
        for rows in counts or (*range(1, config.rows + 1), 19):
            yield partial(self.case, **alike, rows=rows, prefill=rows >= config.torch_rows)
        # With 4300 columns, each sub-group sums several 32-column blocks and groups of scales.
        prefill = rows >= config.torch_rows
        yield partial(self.case, **alike, rows=rows + 1, prefill=prefill, columns=4300)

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
        # GGUF formats get fewer cases, since only their inner loop differs from other formats'.
        for format in GGUF_FORMATS:
            case = partial(cls.case, format=format, gated=False, dtype="bfloat16", columns=700)
            yield from (partial(case, rounded=True, rows=x) for x in (1, 19, MANY_ROWS + 3))
            yield partial(case, rounded=False, rows=3)
            experts = partial(cls.expert_case, format=format, rounded=True)
            yield partial(experts, gated=False, dtype="bfloat16")
        bf16 = Format("bfloat16")
        plain: dict[str, Any] = {"format": bf16, "rounded": False, "dtype": "bfloat16"}
        yield partial(cls.case, **plain, gated=True, rows=MANY_ROWS + 3, activation="Gelu")
        yield partial(cls.expert_case, **plain, gated=True, activation="Clamped")
        for rows in (1, 19):
            case = partial(cls.case, format=bf16, rounded=False, gated=False, rows=rows)
            yield partial(case, columns=2100, dtype="bfloat16")
