"""Which sequence each row of a step belongs to. The other side is Span in sycl/prelude.hpp."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Segment(NamedTuple):
    """Neighbouring spans that attention treats alike, as the host knows them."""

    spans: range
    rows: range
    widest: int  # a bound on a span's rows
    start: int | None = None  # the position of one long chunk of a prompt
    drafted: bool = False  # Then `widest` is the same in every step, so a kernel may be cut to it.


@dataclass(frozen=True)
class Spans:
    """A span is the rows that a step appends to one sequence. Other rows are padding, which
    writes no state and may hold anything."""

    table: Tensor  # int32 [spans, 4]: slot, start, count, first row
    owners: Tensor  # int32 [rows]: a row's span; for padding, any span that starts before it

    @property
    def rows(self) -> int:
        return len(self.owners)

    @property
    def arguments(self) -> dict[str, Tensor]:
        return {"spans": self.table, "owners": self.owners}

    def __len__(self) -> int:
        return len(self.table)

    def __iter__(self) -> Iterator[tuple[int, int, slice]]:
        """The slot, start and rows of each span. It reads the device, so references only."""
        for slot, start, count, first in self.table.tolist():
            if count:
                yield slot, start, slice(first, first + count)
