"""Gives sequences their slots and pages, and keeps what earlier ones left for reuse."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from xrun.engine.rank_group import RankGroup
from xrun.engine.runner import Runner
from xrun.engine.sequence import Sequence
from xrun.kernels.operand import divide_up
from xrun.plan import Plan

_WORTH_A_SNAPSHOT = 32  # tokens that a later request must stand to gain


@dataclass(eq=False)
class Prefix:
    """The cache holds all of `tokens` but the last, which the MTP head's entries depend on."""

    tokens: NDArray[np.int64]
    pages: list[int]
    snapshot: int | None  # Recurrent state cannot rewind, so such a prefix serves only whole.

    @property
    def length(self) -> int:
        return len(self.tokens) - 1


class Placement:
    def __init__(self, plan: Plan, rank_group: RankGroup) -> None:
        self._plan, self._rank_group = plan, rank_group
        self._recurrent = plan.memory.state > 0
        self._lookahead = int(plan.uses_mtp)
        # Stacks, so that a light load keeps touching the same memory.
        self._free_slots = list(reversed(range(plan.max_num_seqs)))
        self._free_pages = list(reversed(range(plan.num_pages)))
        self._free_snapshots = list(reversed(range(plan.cached_prefixes)))
        self._holders = Counter[int]()
        self._placed: list[Sequence] = []
        self._prefixes: list[Prefix] = []  # the one used longest ago first

    def place(self, sequence: Sequence, reuse: bool = True) -> bool:
        """Reserve all that the sequence could ever need, so that nothing is preempted."""
        count = divide_up(sequence.limit, self._plan.block_size)
        if not self._free_slots:
            return False
        if count + sum(len(each.pages) for each in self._placed) > self._plan.num_pages:
            return False
        sequence.slot = self._free_slots.pop()
        source = self._resume(sequence) if reuse and self._plan.cached_prefixes else None
        self._add_pages(sequence, count)
        self._placed.append(sequence)
        if self._recurrent and source and source not in self._prefixes:
            self.remember(sequence)  # It gave up its last page, and nothing later can stand for it.
        self._rank_group.later(Runner.assign, sequence.slot, sequence.pages)
        return True

    def release(self, sequence: Sequence, keep: bool) -> None:
        if keep:
            self.remember(sequence)
        self._placed.remove(sequence)
        self._free_slots.append(sequence.slot)
        self._drop(sequence.pages)

    def remember(self, sequence: Sequence) -> None:
        """Keep the sequence as it stands. It may go on: it only writes beyond this length."""
        if not (self._plan.cached_prefixes and sequence.length):
            return
        tokens = sequence.images.keyed(sequence.tokens[: sequence.length + 1])
        for prefix in list(self._prefixes):
            covered = _common(prefix.tokens, tokens) == len(prefix.tokens)
            if covered and (not self._recurrent or prefix.length == sequence.length):
                self._forget(prefix)
        if len(self._prefixes) == self._plan.cached_prefixes:
            self._forget(self._prefixes[0])
        pages = sequence.pages[: sequence.length // self._plan.block_size + 1]
        self._holders.update(pages)
        snapshot = self._free_snapshots.pop() if self._recurrent else None
        if snapshot is not None:
            self._rank_group.later(Runner.save, sequence.slot, sequence.length, snapshot)
        self._prefixes.append(Prefix(tokens, pages, snapshot))

    def _resume(self, sequence: Sequence) -> Prefix | None:
        prompt = sequence.images.keyed(sequence.tokens)
        best, shared = None, 0
        for prefix in self._prefixes:
            matching = _common(prefix.tokens, prompt) - self._lookahead
            length = min(matching, prefix.length, len(prompt) - 1)
            shared = max(shared, length)
            if length > sequence.length and (length == prefix.length or not self._recurrent):
                best, sequence.length = prefix, length
        if best is not None:
            self._prefixes.remove(best)
            self._prefixes.append(best)
            sequence.cached = sequence.length
            sequence.pages = best.pages[: sequence.length // self._plan.block_size + 1]
            self._holders.update(sequence.pages)
            if best.snapshot is not None:
                self._rank_group.later(
                    Runner.restore, sequence.slot, sequence.length, best.snapshot
                )
        if self._recurrent:
            # Where two prompts have parted, a third is likely to.
            for other in self._placed:
                theirs = other.images.keyed(other.request.prompt)
                matching = _common(theirs, prompt) - self._lookahead
                shared = max(shared, min(matching, len(prompt) - 1))
            fork = shared if shared >= sequence.length + _WORTH_A_SNAPSHOT else 0
            wanted = {fork, sequence.request.boundary or 0}
            sequence.pauses = sorted(at for at in wanted if sequence.length < at < len(prompt))
        return best

    def _add_pages(self, sequence: Sequence, count: int) -> None:
        pages = sequence.pages

        def shares_last() -> bool:
            return bool(pages) and self._holders[pages[-1]] > 1

        while len(self._free_pages) < count - len(pages) + shares_last():
            self._forget(self._prefixes[0])
        if shares_last():  # It is about to be written to.
            shared = pages.pop()
            pages.append(self._take())
            self._rank_group.later(Runner.copy_page, shared, pages[-1])
            self._drop([shared])
        pages += [self._take() for _ in range(count - len(pages))]

    def _take(self) -> int:
        self._holders[page := self._free_pages.pop()] = 1
        return page

    def _drop(self, pages: list[int]) -> None:
        self._holders.subtract(pages)
        self._free_pages += [page for page in reversed(pages) if not self._holders[page]]

    def _forget(self, prefix: Prefix) -> None:
        self._prefixes.remove(prefix)
        self._drop(prefix.pages)
        if prefix.snapshot is not None:
            self._free_snapshots.append(prefix.snapshot)


def _common(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    return int(differences[0]) if len(differences) else size
