"""What layers are told about a step."""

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
        """An empty one."""

    def computing(
        self, step: "Step", x: Operand, routing: Routing
    ) -> AbstractContextManager[tuple[Tensor, Routing]]:
        """What `ops.Combine` takes, once it has ended. Other work may go within it."""


@dataclass(frozen=True, kw_only=True)
class Step:
    """Append each span of rows to its sequence. Prefill and decoding differ only in their spans."""

    run: Run
    workspace: Workspace
    group: Group
    cache: Cache
    spans: Spans
    segments: Sequence[Segment]
    tokens: Tensor  # int32 [rows]
    histories: Tensor  # int32 [slots, context]: each sequence's tokens before its span
    positions: Tensor  # int32 [rows, axes]: for rotary, apart from the place in the cache
    embeddings: Sequence[ImageEmbedding] = ()
    prompt_rows: int = 0
    certain: int = 1  # how many rows of a span that decodes cannot be rejected
    taps: Mapping[int, Operand] = field(default_factory=dict)  # for these layers' outputs
    placements: Mapping[object, Placement] = field(default_factory=dict)  # of the host's experts

    @property
    def rows(self) -> int:
        return self.spans.rows

    def operand(self, name: str, rows: int, width: int, readers: Sequence[Matrix]) -> Operand:
        """A place for these matrices' input. If only torch's matmul reads it, it is in its type."""
        x, dense = self.workspace.operand(name, rows, width), self.workspace.dtype
        direct = readers and all(matrix.order is None for matrix in readers)
        if not (direct and 0 < self.workspace.torch_rows <= self.prompt_rows):
            return x
        return Operand(x.values.view(-1).view(FLOATS[dense])[: x.values.numel()].view(rows, -1))

    def summed(self, share: Tensor) -> Tensor:
        """Adds the other ranks' shares of a result to this one's."""
        if self.group.size > 1:
            self.run(AllReduce(self.group, share))
        return share
