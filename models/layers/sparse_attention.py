"""Attention over the tokens that an indexer picks for each row."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.kernels.layouts.pages import Pages
from xrun.kernels.layouts.spans import Segment, Spans
from xrun.kernels.ops.lagged import Lagged
from xrun.kernels.runtime.kernel import LANES
from xrun.models.cache import Cache
from xrun.models.config import Config
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import Linear
from xrun.models.layers.rope import Angles, Rope
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec

_ROWS = 256  # Rows are indexed this many at a time, since each scores the whole context.


class SparseAttention(Attention):
    """Every rank holds the whole indexer, so all ranks pick the same tokens."""

    def __init__(
        self, config: Config, loader: Loader, name: str, spec: AttentionSpec, rope: Rope
    ) -> None:
        super().__init__(config, loader, name, spec, rope)
        heads, size, self.ratio, tokens = (
            config.size(f"indexer_{x}") for x in ("n_heads", "head_dim", "compress_ratio", "budget")
        )
        if size % BLOCK or size > 512 or self.ratio == 1 or LANES % self.ratio:
            raise config.unsupported(f"an indexer of {size} channels over groups of {self.ratio}")
        self.index_size, self.budget, name = size, tokens // self.ratio, f"{name}.indexer"
        rows = (heads + 1) * size  # the query heads, and one key head
        both = LinearSpec(f"{name}.index_qk_proj", rows, config.hidden, sensitive=True)
        self.index_qk = Linear(loader, both)
        self.readers = self.readers + self.index_qk.matrices
        self.index_q_norm, self.index_k_norm = (
            loader.vector(f"{name}.{x}_layernorm.weight", size, config.norm_offset) for x in "qk"
        )

    def reserve(self, cache: Cache) -> None:
        super().reserve(cache)
        cache.add_index(self, self.index_size, self.ratio)
        cache.add_ring(self, (self.index_size,), reach=self.ratio - 1)

    def __call__(self, step: Step, x: Operand, angles: Angles) -> Tensor:
        assert self.rope
        both = self.index_qk(step, x, "index").view(x.rows, -1, self.index_size)
        (ring,), pages, none = step.cache.recurrent[self], step.cache.pages[self], both[:, :0]
        step.run(
            ops.Rotary(
                q=both[:, :-1],
                k=none,
                v=none,
                q_norm=self.index_q_norm,
                k_norm=None,
                epsilon=self.epsilon,
                angles=angles[self.rope],
                spans=step.spans,
                # Nothing is written to these pages. They only tell the op the head size.
                pages=Pages(pages.pool, pages.table, pages.kind, self.index_size),
                queries=self._index_queries(step),
            )
        )
        lagged = Lagged(both[:, -1], ring.places, self.spec.first_position)
        step.run(
            ops.PoolKeys(
                lagged=lagged,
                norm=self.index_k_norm,
                epsilon=self.epsilon,
                frequencies=self.rope.frequencies,
                gain=self.rope.gain,
                spans=step.spans,
                pages=step.cache.indexes[self],
            )
        )
        step.run(ops.Remember(lagged=lagged, spans=step.spans))
        return super().__call__(step, x, angles)

    def _index_queries(self, step: Step) -> Tensor:
        heads = self.index_qk.sizes[0] // self.index_size - 1
        return step.workspace.take("index queries", step.rows, heads, self.index_size)

    def _attend(self, step: Step, dense: ops.PagedAttention) -> None:
        rows, start = dense.segment.rows, dense.segment.start
        if start is not None and (start + len(rows)) // self.ratio <= self.budget:
            step.run(dense)
            return
        integers = partial(step.workspace.take, dtype=torch.int32)
        for first in range(0, len(rows), _ROWS):
            own = rows[first : first + _ROWS]
            count = len(own)
            picking = ops.PickTiles(
                queries=self._index_queries(step)[own.start : own.stop],
                first_row=own.start,
                spans=step.spans,
                pages=step.cache.indexes[self],
                budget=self.budget,
                picks=integers("picks", count, self.budget + 2),
                out=Spans(integers("picked spans", count, 4), integers("picked owners", count)),
            )
            step.run(picking)
            step.run(
                replace(
                    dense,
                    queries=dense.queries[first : first + count],
                    spans=picking.out,
                    segment=Segment(range(count), range(count), 1),
                    picks=picking.picks,
                    gate=None if dense.gate is None else dense.gate[first : first + count],
                    out=dense.out.narrow(first, count),
                )
            )
