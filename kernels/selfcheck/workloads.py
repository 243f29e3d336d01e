"""Ops at a large model's sizes, for timing. Their values are random, since a GPU may compress
memory that is uniform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.packed import PANEL, Format, PackedWeight
from xrun.kernels.layouts.pages import Pages
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.layouts.spans import Segment
from xrun.kernels.op import Op
from xrun.kernels.ops.delta import note_width
from xrun.kernels.ops.sample import encode_settings
from xrun.kernels.runtime.memory import Arena, Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.sampling import Sampling

_FORMATS = {
    "int4": Format("int4", 128, "float16"),
    "int8": Format("int8", 128, "float16"),
    "fp8": Format("e4m3", 128, "bfloat16"),
    "bf16": Format("bfloat16"),
}
_DTYPE = "bfloat16"
_HEAD, _KV_HEADS, _SHARING, _PAGE = 128, 4, 8, 64
_EXPERTS, _CHOICES = 256, 8


@dataclass(frozen=True)
class Workload:
    ops: Sequence[Op]  # alike, each on tensors of its own
    bytes: int  # the least that they must move between them


@dataclass(frozen=True)
class Workloads:
    device: torch.device
    width: int = 4096  # the hidden size, which the other sizes follow
    layers: int = 24  # enough that a workload cannot sit in a cache

    def main(self) -> dict[tuple[str, int], Callable[[], Workload]]:
        """By name and rows. Each is made when it is called, so that memory holds one at a time."""
        kinds: list[tuple[str, Callable[[int], Workload], tuple[int, ...]]] = [
            *((f"matmul {x}", partial(self.matmul, format=x), (1, 4, 16)) for x in _FORMATS),
            ("experts int4", self.experts, (1, 16)),
            ("attention", self.attention, (1, 4)),
            ("DeltaNet", self.delta, (1, 4)),
            ("norm", self.norm, (1, 512)),
            ("sampling", self.sample, (1, 16)),
        ]
        return {(name, x): partial(make, x) for name, make, counts in kinds for x in counts}

    def matmul(self, rows: int, format: str = "int4", prompt: bool = False) -> Workload:
        build, kind = CaseBuilder(self.device), _FORMATS[format]
        # A prompt's time goes to arithmetic, wherever the weights lie.
        count = divide_up(self.layers * 4, 48 if prompt else kind.bits)
        weights = [self._weight(kind, 2 * self.width, self.width) for _ in range(count)]
        matmul = partial(
            ops.Matmul,
            x=build.input_operand(rows, self.width, kind.is_integer),
            out=build.output_operand(rows, 2 * self.width, False),
            prompt_rows=rows * prompt,
            dtype=_DTYPE,
        )
        return Workload([matmul(weight=x) for x in weights], count * weights[0].nbytes)

    def experts(self, rows: int) -> Workload:
        """The gate and up projections. Layers share the experts, and choose their own."""
        build, height, width = CaseBuilder(self.device), max(self.width // 4, 64), self.width // 2
        weight = self._weight(_FORMATS["int4"], _EXPERTS * height, width)
        spans, routings = build.spans([(0, rows)]), []
        for _ in range(divide_up(self.layers, rows)):
            out = Routing.empty(Workspace(self.device), rows, _CHOICES, _EXPERTS, _EXPERTS)
            logits = build.normal(rows, _EXPERTS)
            ops.Route(
                logits=logits, spans=spans, normalize=True, first_expert=0, out=out
            ).reference()
            routings.append(out)
        matmul = partial(
            ops.Matmul,
            weight=weight,
            x=build.input_operand(rows, width, True),
            out=build.output_operand(rows * _CHOICES, height // 2, True),
            gated=True,
            dtype=_DTYPE,
        )
        chosen = sum(len({expert for expert, _ in each}) for each in routings)
        matmuls = [matmul(routing=each, sources=each.sources) for each in routings]
        return Workload(matmuls, chosen * weight.nbytes // _EXPERTS)

    def attention(self, rows: int) -> Workload:
        """The last rows of one sequence."""
        build, context, heads = CaseBuilder(self.device), 2 * self.width, _KV_HEADS * _SHARING
        table = build.permutation(context // _PAGE)[None]
        sizes = {"pages": table.numel(), "page_size": _PAGE, "heads": _KV_HEADS, "head_size": _HEAD}
        caches = [
            Pages.empty(table, _DTYPE, **sizes, allocate=Arena(self.device))
            for _ in range(self.layers)
        ]
        for pool in (each.pool.view(torch.bfloat16) for each in caches):
            pool.copy_(build.normal(*pool.shape[1:]))
        attention = partial(
            ops.PagedAttention,
            queries=build.normal(rows, heads, _HEAD),
            spans=build.spans([(context - rows, rows)]),
            segment=Segment(range(1), range(rows), rows),
            scale=_HEAD**-0.5,
            out=build.output_operand(rows, heads * _HEAD, True),
            dtype=_DTYPE,
        )
        return Workload([attention(pages=x) for x in caches], self.layers * caches[0].pool.nbytes)

    def delta(self, rows: int) -> Workload:
        """One sequence. It reads a state and leaves one, with all but one row as drafts."""
        build, key_heads = CaseBuilder(self.device), divide_up(self.width, 2 * _HEAD)
        heads = 3 * key_heads
        state = build.normal(heads, _HEAD, _HEAD)
        z, a, b = build.normal(rows, heads * (_HEAD + 2)).tensor_split([-2 * heads, -heads], 1)
        delta = partial(
            ops.Delta,
            mixed=build.normal(rows, (2 * key_heads + heads) * _HEAD).mul_(_HEAD**-0.5),
            z=z,
            a=a,
            b=b,
            a_log=build.normal(heads),
            dt_bias=build.normal(heads),
            norm=build.normal(_HEAD),
            epsilon=1e-6,
            key_heads=key_heads,
            spans=build.spans([(1, rows)]),
            held=build.normal(1, heads).fill_(1),
            pending=build.normal(1, heads, rows - 1, note_width(_HEAD, _HEAD)),
            out=build.output_operand(rows, heads * _HEAD, True),
        )
        deltas = [delta(states=self._copies(state, 1)) for _ in range(self.layers)]
        return Workload(deltas, self.layers * 2 * state.nbytes)

    def norm(self, rows: int) -> Workload:
        """It reads two rows of floats, and writes two and the 8-bit codes."""
        build = CaseBuilder(self.device)
        row = build.normal(self.width)
        norm = partial(ops.Norm, weight=row, width=self.width, epsilon=1e-6)
        norms = [
            norm(
                residual=self._copies(row, rows),
                update=self._copies(row, rows),
                out=build.output_operand(rows, self.width, True),
            )
            for _ in range(self.layers * 16 if rows == 1 else divide_up(self.layers, 3))
        ]
        return Workload(norms, len(norms) * rows * self.width * 17)

    def sample(self, rows: int) -> Workload:
        """Top-k and top-p, as Qwen's models ask, for a row of each sequence."""
        build, vocabulary = CaseBuilder(self.device), 60 * self.width
        settings = encode_settings(Sampling(top_k=20, top_p=0.95), 0, 0)
        spans = build.spans([(0, 1)] * rows)
        op = ops.Sample(
            logits=build.normal(spans.rows, vocabulary).mul_(2),
            vocabulary=vocabulary,
            spans=spans,
            tokens=build.integers(0, vocabulary, spans.rows),
            settings=self._copies(torch.from_numpy(settings), rows),
            histories=build.integers(0, vocabulary, rows, 1),
            samples=build.integer_output(spans.rows),
        )
        count = divide_up(self.layers, rows)  # In a step too, the logits are still in a cache.
        return Workload([op] * count, count * rows * vocabulary * 4)

    def _weight(self, format: Format, rows: int, columns: int) -> PackedWeight:
        panel = CaseBuilder(self.device).weight(format, PANEL, columns)
        return panel.map(lambda part: self._copies(part[0], rows // PANEL))

    def _copies(self, values: Tensor, *counts: int) -> Tensor:
        return Arena(self.device)((*counts, *values.shape), values.dtype).copy_(values)
