"""The ranks that run a model together, as its ops see them."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    # Sums a contiguous float32 tensor over the ranks, in place. Every rank gets the same bits.
    all_reduce: Callable[[Tensor], None] = lambda tensor: None

    def join_columns(self, part: Tensor, first: int, width: int) -> Tensor:
        """The whole of a matrix of which this rank holds the columns from `first` on."""
        if self.size == 1:
            return part
        whole = part.new_zeros(len(part), width)
        whole[:, first : first + part.shape[1]] = part
        self.all_reduce(whole)
        return whole


ALONE = Group()
