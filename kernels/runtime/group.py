"""The process group of the ranks that run one model: rank, size and all-reduce."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    # Sums a contiguous float32 tensor over the ranks, in place. Every rank gets the same bits.
    all_reduce: Callable[[Tensor], None] = lambda tensor: None

    def join_columns(self, own: Tensor, first: int, width: int) -> Tensor:
        """All-gather a matrix of which this rank holds the columns from `first` on."""
        if self.size == 1:
            return own
        whole = own.new_zeros(len(own), width)
        whole[:, first : first + own.shape[1]] = own
        self.all_reduce(whole)
        return whole


ALONE = Group()
