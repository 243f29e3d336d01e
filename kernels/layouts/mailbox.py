"""The memory through which ranks send each other rows. Mirrors sycl/mailbox.hpp.

Each rank has a mailbox in its own device's memory. Its peers write into it, and only it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from xrun.kernels.layouts.operand import BLOCK, round_up
from xrun.kernels.layouts.packed import FLOATS

MOST_RANKS = 8  # A kernel takes each rank's mailbox as an argument.
_HEADER_WORDS = 16  # A cell's flag has a cache line to itself.
_FEWEST_SLOTS = 64
_WORD_BYTES = 4


@dataclass(frozen=True)
class SharedMemory:
    """Device memory that torch does not know of, and that may belong to another process."""

    address: int  # as this process's kernels see it


class MailboxShape(NamedTuple):
    """A mailbox is int32 [slots][2][ranks][header + words]: a cell for each sender, in two sets.

    A slot's exchanges alternate between the sets, so a rank can send while a peer still reads.
    """

    ranks: int
    slots: int
    words: int
    dtype: str  # in which the layers' results are sent

    @classmethod
    def of(cls, ranks: int, rows: int, width: int, model_dtype: str) -> "MailboxShape":
        """The shape in which one exchange sums `rows` rows of the residual stream."""
        # bfloat16 also serves a float16 model, whose partial sums could overflow float16.
        dtype = "float32" if model_dtype == "float32" else "bfloat16"
        words = round_up(width, 2 * BLOCK) * FLOATS[dtype].itemsize // _WORD_BYTES
        return cls(ranks, max(rows, _FEWEST_SLOTS), words, dtype)

    @property
    def cells(self) -> tuple[int, ...]:
        return self.slots, 2, self.ranks, _HEADER_WORDS + self.words

    @property
    def nbytes(self) -> int:
        return torch.Size(self.cells).numel() * _WORD_BYTES

    def capacity(self, dtype: str) -> int:
        """The values of `dtype` that fit a cell."""
        return self.words * _WORD_BYTES // FLOATS[dtype].itemsize


@dataclass(frozen=True)
class Mailboxes:
    """One rank's view of every rank's mailbox."""

    shape: MailboxShape
    rank: int
    memory: Sequence[Tensor | SharedMemory]
    # int32 [1 + slots]. First 0, or 1 + a rank that a poll gave up on. Then each slot's exchanges.
    state: Tensor
    polls: int  # after which a kernel gives up waiting

    @classmethod
    def on_meta(cls, shape: MailboxShape, rank: int = 0) -> "Mailboxes":
        """Mailboxes with no memory, for tracing."""
        meta = torch.empty(0, dtype=torch.int32, device="meta")
        memory = [meta.new_empty(shape.cells) for _ in range(shape.ranks)]
        return cls(shape, rank, memory, meta.new_empty(1 + shape.slots), polls=1)

    @property
    def arguments(self) -> dict[str, Tensor | SharedMemory | int | None]:
        peers = [*self.memory, *[None] * (MOST_RANKS - len(self.memory))]
        own = {"inbox": self.memory[self.rank], "state": self.state}
        sizes = {"rank": self.rank, "words": self.shape.words, "polls": self.polls}
        return {**own, **sizes, **{f"mailbox{rank}": x for rank, x in enumerate(peers)}}

    def late_rank(self) -> int | None:
        """The rank whose part did not come in time, if any. The device must be idle."""
        late = int(self.state[0])
        return late - 1 if late > 0 else None

    def give_up(self) -> bool:
        """End every wait as if its polls had run out. Only a CPU's running kernels can be told."""
        if self.state.is_cpu and not self.state.numpy()[0]:
            self.state.numpy()[0] = -1
        return self.state.is_cpu
