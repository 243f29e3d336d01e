"""The context of one forward pass, which every layer receives."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from xrun.kernels.layouts.operand import Operand
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.layouts.spans import Segment, Spans
from xrun.kernels.ops import AllReduce
from xrun.kernels.runtime.backend import Run
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.memory import Workspace
from xrun.models.cache import Cache
from xrun.models.vision.image_layout import ImageEmbedding
from xrun.quant.part import Matrix


class Placement(Protocol):
    """Where a layer's experts are computed."""

    def routing(self, step: "Step") -> Routing:
        """Empty buffers for the router's output."""

    def computing(
        self, step: "Step", x: Operand, routing: Routing
    ) -> AbstractContextManager[tuple[Tensor, Routing]]:
        """Yields the inputs of `ops.Combine`, valid after the block. Ops in it may overlap."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """Appends a span of rows to each sequence. Prefill and decode differ only in their spans."""

    run: Run
    workspace: Workspace
    group: Group
    cache: Cache
    spans: Spans
    segments: Sequence[Segment]
    tokens: Tensor  # int32 [rows]
    histories: Tensor  # int32 [slots, context]: each sequence's tokens before its span
    positions: Tensor  # int32 [rows, axes]: rotary positions; images shift them from the indices
    embeddings: Sequence[ImageEmbedding] = ()
    prompt_rows: int = 0
    certain: int = 1  # the leading rows of a decode span that are not drafts
    taps: Mapping[int, Operand] = field(default_factory=dict)  # by layer: where to copy its output
    placements: Mapping[object, Placement] = field(default_factory=dict)  # for offloaded experts

    @property
    def rows(self) -> int:
        return self.spans.rows

    def operand(self, name: str, rows: int, width: int, readers: Sequence[Matrix]) -> Operand:
        """A buffer for the input of `readers`, in the model's dtype if torch's matmul reads it."""
        x, dense = self.workspace.operand(name, rows, width), self.workspace.dtype
        direct = readers and all(matrix.order is None for matrix in readers)
        if not (direct and 0 < self.workspace.torch_rows <= self.prompt_rows):
            return x
        return Operand(x.values.view(-1).view(FLOATS[dense])[: x.values.numel()].view(rows, -1))

    def summed(self, share: Tensor) -> Tensor:
        """All-reduce this rank's partial sum, in place."""
        if self.group.size > 1:
            self.run(AllReduce(self.group, share))
        return share
