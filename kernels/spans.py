"""Which sequence each row of a step belongs to. The other side is Span in sycl/prelude.hpp."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Spans:
    """Each sequence has `rows` rows. The first `count` are real, and padding writes no state."""

    table: Tensor  # int32 [sequences, 3]: slot, start, count
    rows: int
    on_host: Callable[[], int] | None = None  # for a prefill chunk: its start, without a read

    @property
    def sequences(self) -> int:
        return self.table.shape[0]

    @property
    def total_rows(self) -> int:
        return self.sequences * self.rows

    @property
    def arguments(self) -> dict[str, Tensor | int]:
        return {"spans": self.table, "span_rows": self.rows}

    def __iter__(self) -> Iterator[tuple[int, int, slice]]:
        """The slot, start and real rows of each sequence. It reads the device, so twins only."""
        for index, (slot, start, count) in enumerate(self.table.tolist()):
            if count:
                yield slot, start, slice(index * self.rows, index * self.rows + count)
