from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Work
from xrun.kernels.operand import Operand, divide_up
from xrun.kernels.pages import Pages
from xrun.kernels.shape import Shape
from xrun.kernels.spans import Spans

_TWIN_ROWS = 64  # keeps the twin's scores from growing with the square of a chunk
_MOST_SPLITS = 64


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Causal attention over the cache, which already holds the step's own keys and values."""

    queries: Tensor  # [rows, heads, padded head size]
    spans: Spans
    pages: Pages
    scale: float
    out: Operand  # zero in padding rows
    gate: Tensor | None = None  # [rows, heads, head size]; its sigmoid multiplies the result
    first_position: int = 0  # the cache holds nothing before it

    def twin(self) -> None:
        queries = self.queries[..., : self.pages.head_size]
        out = torch.zeros_like(queries)
        for slot, start, rows in self.spans:
            keys, values = self.pages.read(slot, self.first_position, start + len(out[rows]))
            earlier = start - self.first_position
            for q, result in zip(*(x[rows].split(_TWIN_ROWS) for x in (queries, out)), strict=True):
                earlier += len(q)
                result.copy_(self._attend(q, keys[:earlier], values[:earlier]))
            if self.gate is not None:
                out[rows] *= self.gate[rows].sigmoid()
        self.out.write(out.flatten(1))

    def _attend(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The queries belong to the last keys."""
        scores = torch.einsum("rhgc,thc->hgrt", q.unflatten(1, (self.pages.heads, -1)), keys)
        future = scores.new_ones(len(q), len(keys), dtype=torch.bool).triu(len(keys) - len(q) + 1)
        weights = (scores * self.scale).masked_fill(future, -torch.inf).softmax(-1)
        return torch.einsum("hgrt,thc->rhgc", weights, values).flatten(1, 2)

    def lower(self, shape: Shape, workspace: Workspace) -> Work:
        rows, heads, padded = self.queries.shape
        sharing = heads // self.pages.heads
        held_heads = max(n for n in range(1, shape.queries + 1) if sharing % n == 0)
        held_rows = 1 if self.spans.rows == 1 else shape.queries // held_heads
        groups = self.spans.sequences * divide_up(self.spans.rows, held_rows) * heads // held_heads
        splits = min(divide_up(shape.groups, groups), _MOST_SPLITS)
        partials = workspace.take("attention partials", rows, heads, splits, padded + 2)
        shared = {**self.spans.arguments, "partials": partials, "heads": heads, "splits": splits}
        yield Launch(
            shape.kernel("attention", **self.pages.constants, kRows=held_rows, kHeads=held_heads),
            groups * splits,
            {
                **shared,
                **self.pages.arguments,
                "all_queries": self.queries,
                "first_position": self.first_position,
                "scale": self.scale,
            },
        )
        group_blocks = max(shape.parts, rows * self.out.blocks // shape.groups)
        yield Launch(
            shape.kernel("merge", kHead=self.pages.head_size),
            rows * divide_up(self.out.blocks, group_blocks),
            {
                **shared,
                "out": self.out,
                "gate": self.gate,
                "gate_stride": 0 if self.gate is None else self.gate.stride(0),
                "gate_head_stride": 0 if self.gate is None else self.gate.stride(1),
                "group_blocks": group_blocks,
            },
        )
