"""The process group of the ranks that run one model, and how they exchange values."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from xrun.kernels.layouts.mailbox import Mailboxes


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    # On the host: sums a contiguous float32 tensor over the ranks, in place. Every rank gets the
    # same bits.
    all_reduce: Callable[[Tensor], None] = lambda tensor: None
    # With these, a step's exchanges are kernels, and do not call `all_reduce`.
    mailboxes: Mailboxes | None = None
    barrier: Callable[[], object] = lambda: None


ALONE = Group()
