from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.config import MANY_ROWS, KernelConfig
from xrun.kernels.layouts.operand import Operand, divide_up, round_up
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.layouts.pages import Pages
from xrun.kernels.layouts.spans import Segment, Spans
from xrun.kernels.op import Cases, HostCall, Launch, Op, Variant, Work
from xrun.kernels.ops.torch_attention import PrefillAttention
from xrun.kernels.runtime.kernel import LANES
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CHUNKS, DECODING, PROMPT, CaseBuilder, Ranges

_TWIN_ROWS = 64  # keeps the reference's scores from growing with the square of a chunk
_USUAL_WINDOW, _WIDEST_CHECKED_WINDOW = 1024, 4096  # Gemma's and Mistral's
_UNBOUNDED = 1 << 30


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Op):
    """Attention over the cache, which already holds the step's own keys and values."""

    queries: Tensor  # [the segment's rows, heads, padded head size]
    spans: Spans
    segment: Segment
    pages: Pages
    scale: float
    out: Operand  # zero in padding rows
    gate: Tensor | None = None  # [rows, heads, head size]; its sigmoid multiplies the result
    picks: Tensor | None = None  # with `spans`, as PickTiles gives them
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax, and has no value
    first_position: int = 0  # the cache holds nothing before it
    window: int | None = None  # A row sees only what is less far from it than this.
    causal: bool = True  # If not, it also sees the later rows of its span.
    dtype: str = "float32"
    most_splits: int = 64  # A case lowers it, so that a split has several chunks.
    most_torch_rows: int | None = None  # A case sets it, so that torch gets several slices.

    def reference(self) -> None:
        queries = self.queries[..., : self.pages.head_size]
        out = torch.zeros_like(queries)
        base = self.segment.rows.start
        for span, (slot, start, count, first) in enumerate(self._table.tolist()):
            if not count:
                continue
            rows = slice(first - base, first - base + count)
            keys, values = self.pages.read(slot, self._visible(span, start, count))
            earlier = len(keys) - count
            for q, result in zip(*(x[rows].split(_TWIN_ROWS) for x in (queries, out)), strict=True):
                seen = slice(earlier + len(q) if self.causal else None)
                result.copy_(self._attend(q, keys[seen], values[seen], earlier))
                earlier += len(q)
            if self.gate is not None:
                out[rows] *= self.gate[rows].sigmoid()
        self.out.write(out.flatten(1))

    @property
    def _table(self) -> Tensor:
        return self.spans.table[self.segment.spans.start : self.segment.spans.stop]

    @property
    def _reach(self) -> dict[str, int]:
        """How many positions a row sees on each side."""
        behind = self.window - 1 if self.window else _UNBOUNDED
        return {"behind": behind, "ahead": 0 if self.causal else behind}

    def _oldest(self, position: int) -> int:
        """The first position that a row sees. The pages before it may be another sequence's."""
        return max(self.first_position, position - self._reach["behind"])

    def _visible(self, span: int, start: int, count: int) -> Tensor:
        """The positions that any of a span's rows sees."""
        places = torch.arange(self._oldest(start), start + count, device=self.queries.device)
        if self.picks is None:
            return places
        picks, lanes = self.picks[span, places // LANES], places % LANES
        return ((picks >> 16 & 0xFFFF) * LANES + lanes)[(picks >> lanes & 1).bool()]

    def _mask(self, like: Tensor, rows: int, keys: int, earlier: int) -> Tensor:
        """What is added to the scores of rows that follow `earlier` of the keys."""
        (behind, ahead), hidden = self._reach.values(), like.new_full((rows, keys), -torch.inf)
        mask = hidden.triu(min(earlier + ahead + 1, keys))
        return mask.add_(hidden.tril_(earlier - behind - 1)) if self.window else mask

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor, earlier: int) -> Tensor:
        scores = torch.einsum("rhgc,thc->hgrt", q.unflatten(1, (self.pages.heads, -1)), keys)
        scores = scores * self.scale + self._mask(scores, len(q), len(keys), earlier)
        if self.sinks is not None:
            sinks = self.sinks.view(*scores.shape[:2], 1, 1).expand(-1, -1, len(q), 1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(-1)[..., : len(keys)]
        return torch.einsum("hgrt,thc->rhgc", weights, values).flatten(1, 2)

    def variants(self) -> tuple[Variant, ...]:
        return _VARIANTS

    def _merge(self, config: KernelConfig, partials: Tensor, sinks: Tensor | None) -> Launch:
        rows, heads, _ = self.queries.shape
        group_blocks = max(config.parts, rows * self.out.blocks // config.groups)
        return Launch(
            config.kernel("merge", kHead=self.pages.head_size),
            rows * divide_up(self.out.blocks, group_blocks),
            {
                **self.spans.arguments,
                **self._reach,
                "row_base": self.segment.rows.start,
                "partials": partials,
                "heads": heads,
                "splits": partials.shape[2],
                "out": self.out,
                "gate": self.gate,
                "sinks": sinks,
                "gate_stride": 0 if self.gate is None else self.gate.stride(0),
                "gate_head_stride": 0 if self.gate is None else self.gate.stride(1),
                "group_blocks": group_blocks,
            },
        )

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, heads, padded = self.queries.shape
        sharing, widest = heads // self.pages.heads, self.segment.widest
        held_heads = max(n for n in range(1, config.queries + 1) if sharing % n == 0)
        held_rows = config.queries // held_heads
        if widest == 1 or self.segment.drafted:
            held_rows = divide_up(widest, divide_up(widest, held_rows))
        groups = len(self.segment.spans) * divide_up(widest, held_rows) * heads // held_heads
        splits = min(divide_up(config.groups, groups), self.most_splits)
        partials = workspace.take("attention partials", rows, heads, splits, padded + 2)
        held, sparse = {"kRows": held_rows, "kHeads": held_heads}, self.picks is not None
        constants = {**self.pages.constants, **held, "kSparse": sparse}
        yield Launch(
            config.attention_kernel(held_rows * held_heads, padded, **constants),
            groups * splits,
            {
                **self.pages.arguments,
                **self._reach,
                "spans": self._table,
                "picks": self.picks,
                "pick_stride": 0 if self.picks is None else self.picks.stride(0),
                "widest": widest,
                "row_base": self.segment.rows.start,
                "partials": partials,
                "heads": heads,
                "splits": splits,
                "all_queries": self.queries,
                "first_position": self.first_position,
                "scale": self.scale,
            },
        )
        yield self._merge(config, partials, self.sinks)

    def through_torch(self, config: KernelConfig, workspace: Workspace) -> Work:
        pages, (rows, heads, padded), start = self.pages, self.queries.shape, self.segment.start
        assert start is not None
        partials = workspace.take("attention partials", rows, heads, 1, padded + 2)
        origin, dtype = self._oldest(start) // LANES * LANES, FLOATS[self.dtype]
        context = pages.table.shape[1] * pages.pool.shape[2] * LANES
        capacity = min(context, (self.window or context) + rows + LANES)
        cache = workspace.take("dense cache", 2, pages.heads, capacity, padded, dtype=dtype)
        shares = divide_up(config.groups, pages.heads)
        yield Launch(
            config.kernel("unpage", **pages.constants, Dense=self.dtype),
            pages.heads * shares,
            {
                **pages.arguments,
                "spans": self._table,
                "keys": cache[0],
                "values": cache[1],
                "origin": origin,
                "capacity": capacity,
                "shares": shares,
            },
        )
        attention = PrefillAttention(
            self.queries,
            cache,
            partials[:, :, 0, :padded],
            workspace,
            visible=range(self._oldest(start) - origin, start + rows - origin),
            scale=self.scale,
            window=self.window,
            sinks=self.sinks,
            most_rows=self.most_torch_rows,
        )

        def attend() -> None:
            attention()
            partials[..., padded:] = 1  # A single split, with a mass of 1.

        yield HostCall("torch attention", attend)
        yield self._merge(config, partials, None)

    @classmethod
    def case(
        cls,
        build: CaseBuilder,
        kind: str,
        size: int,
        sharing: int,
        ranges: Ranges,
        gated: bool = False,
        dtype: str = "float32",
        drafted: bool = False,
        most_splits: int = 64,
        most_torch_rows: int | None = None,
        window: int | None = None,
        causal: bool = True,
        sinks: bool = False,
        sparse: bool = False,
    ) -> Self:
        """`sharing` query heads share each KV head. The gated form also leaves position 0 empty."""
        first = int(gated)
        ranges = [(start + first, count) for start, count in ranges]
        spans = build.spans(ranges)
        widest = max(count for _, count in ranges)
        start = ranges[0][0] if widest >= MANY_ROWS else None
        segment = Segment(range(len(ranges)), range(spans.rows), widest, start, drafted)
        pages = build.pages(kind, 2, size, [sum(each) for each in ranges])
        for slot, start, rows in spans:
            length = start + rows.stop - rows.start - first
            pages.write(slot, first, build.normal(length, 2, size), build.normal(length, 2, size))
        heads = 2 * sharing
        queries = build.normal(spans.rows, heads, round_up(size, LANES))
        queries[..., size:] = 0
        return cls(
            queries=queries,
            spans=spans,
            segment=segment,
            pages=pages,
            scale=2 * size**-0.5,
            out=build.output_operand(spans.rows, heads * size, True),
            gate=build.normal(spans.rows, heads, 2 * size)[..., size:] if gated else None,
            sinks=build.normal(heads).mul_(4).round_() if sinks else None,
            picks=_sample_picks(build, ranges) if sparse else None,
            first_position=first,
            window=window,
            causal=causal,
            most_splits=most_splits,
            most_torch_rows=most_torch_rows,
            dtype=dtype,
        )

    @property
    def _similar_case(self) -> partial[Self]:
        """A small case of this op's kind. The caller gives it `ranges` and `window`."""
        return partial(
            self.case,
            kind=self.pages.kind,
            size=self.pages.head_size,
            sharing=self.queries.shape[1] // self.pages.heads,
            gated=self.gate is not None,
            causal=self.causal,
            sinks=self.sinks is not None,
            sparse=self.picks is not None,
            dtype=self.dtype,
        )

    def cases(self, config: KernelConfig) -> Cases:
        widest, drafted = self.segment.widest, self.segment.drafted
        ranges = _drafts(widest) if drafted else DECODING if widest == 1 else CHUNKS
        window = self.window and min(self.window, 40)
        case = partial(self._similar_case, ranges=ranges, drafted=drafted, window=window)
        yield case
        yield partial(case, ranges=tuple((300 + at, count) for at, count in ranges), most_splits=2)

    def torch_cases(self, config: KernelConfig) -> Cases:
        """A whole call, and slices beyond a window of a real size.

        Layers with and without a window launch the same kernels, so one is checked for them all.
        """
        yield partial(self._similar_case, ranges=PROMPT)
        window = min(self.window or _USUAL_WINDOW, _WIDEST_CHECKED_WINDOW)
        ranges = tuple((window + start, count) for start, count in PROMPT)
        yield partial(self._similar_case, ranges=ranges, window=window, most_torch_rows=40)

    @classmethod
    def all_cases(cls) -> Cases:
        kinds = ("bfloat16", "float16", "float32", "e4m3", "e5m2")
        for kind, size, sharing in zip(kinds, (64, 128, 72, 128, 64), (1, 7, 3, 4, 2), strict=True):
            for ranges in (DECODING, CHUNKS, PROMPT):
                yield partial(cls.case, kind=kind, size=size, sharing=sharing, ranges=ranges)
        yield partial(cls.case, kind="bfloat16", size=64, sharing=1, ranges=((700, 1),), gated=True)
        yield partial(cls.case, kind="e4m3", size=80, sharing=6, ranges=_drafts(8), drafted=True)
        yield partial(
            cls.case, kind="bfloat16", size=64, sharing=1, ranges=((700, 1),), most_splits=2
        )
        yield partial(
            cls.case, kind="float16", size=32, sharing=1, ranges=((1500, 2),), drafted=True
        )
        plain = partial(cls.case, kind="bfloat16", size=64, sharing=2)
        for window, causal in ((None, False), (5, False), (200, False), (1, True), (150, True)):
            yield partial(plain, ranges=((250, 16), (3, 9)), window=window, causal=causal)
        yield partial(plain, ranges=PROMPT, window=21, gated=True, sinks=True)
        yield partial(plain, ranges=PROMPT, window=128, sinks=True, most_torch_rows=40)
        yield partial(plain, ranges=DECODING, window=32, most_splits=2, sinks=True)
        yield partial(plain, ranges=DECODING, gated=True, sparse=True)


def _sample_picks(build: CaseBuilder, ranges: Ranges) -> Tensor:
    """Of spans of one row. The first and the last tile stay, and those between come in reverse."""
    lasts = [start // LANES for start, _ in ranges]
    picks = build.integers(0, 1 << LANES, len(ranges), max(lasts) + 1)
    for span, last in enumerate(lasts):
        tiles = [0, *range(last - 1, 0, -1), last][: last + 1]
        picks[span, : last + 1] |= picks.new_tensor(tiles) << 16
        picks[span, 0] |= 3
    return picks


def _drafts(widest: int) -> Ranges:
    """The first rows of a span end in one split, and the others in the next."""
    return ((127, widest), (3, 1), (20, widest - 1))


_VARIANTS = (
    Variant(
        "torch",
        PagedAttention.through_torch,
        PagedAttention.torch_cases,
        lambda op, config: config.torch_rows > 0 and op.segment.start is not None and op.causal,
        dense=True,
        through_torch=True,
    ),
    Variant("plain", PagedAttention.lower, PagedAttention.cases),
)
