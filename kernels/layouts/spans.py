"""Which sequence each row of a step belongs to. Mirrors Span in sycl/prelude.hpp."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Segment(NamedTuple):
    """Adjacent spans that one launch of attention serves, as the host knows them."""

    spans: range
    rows: range
    widest: int  # the most rows that any of the spans may have
    start: int | None = None  # the first position, if the segment is one long prefill chunk
    drafted: bool = False  # for verifying drafts: `widest` is fixed, so kernels specialize on it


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
        """Each span's slot, start and rows. This reads the device, so only references use it."""
        for slot, start, count, first in self.table.tolist():
            if count:
                yield slot, start, slice(first, first + count)
