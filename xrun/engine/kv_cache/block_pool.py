"""The blocks of one cache group, and the eviction rule that all groups share.

A block that no sequence pins stays cached until its space is needed. The block of the lowest
priority is evicted first, and within a priority the least recently used. It is swapped out if host
memory has a free block or one that ranks no higher, and is otherwise dropped.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from xrun.engine.batch import Assign, Command, CopyPage, Swap
from xrun.models.cache_config import CacheConfig, CacheGroup


class Priority(IntEnum):
    """A priority above NORMAL expires when its block goes unused for some number of requests."""

    SUPERSEDED = 0  # a snapshot whose conversation has a later one
    NORMAL = 1
    ANSWER = 2  # a prefix that ends with an answer, which only a next turn would reuse
    UNPROVEN = 3  # a prompt that may be a conversation's first turn, or a one-off request
    SHARED = 4  # a prefix that two prompts had in common
    CONVERSATION = 5


# Recency says little at these priorities, so the block that saves the least prefill goes first.
_GUESSES = (Priority.ANSWER, Priority.UNPROVEN)
_GUESS_REQUESTS = 8  # ANSWER and UNPROVEN expire once a block goes unused for this many requests.
# The same for SHARED and CONVERSATION. Pages expire sooner, as one conversation can hold them all.
_PAGE_REQUESTS, _SNAPSHOT_REQUESTS = 16, 64


@dataclass(eq=False, kw_only=True)
class CachedBlock:
    tier: "Tier | None" = None  # None once it is dropped
    number: int = -1
    priority: Priority = Priority.NORMAL
    used: int = 0  # the pool's request count when the block was last used
    saves: int = 0  # the tokens of prefill that a hit on this block saves

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.saves if self.priority in _GUESSES else 0

    def set_priority(self, priority: Priority) -> None:
        """This also makes the block the last to be evicted at that priority."""
        assert self.tier
        del self.tier.queues[self.priority][self]
        self.tier.queues[priority][self] = None
        self.priority = priority

    def drop(self) -> None:
        if self.tier:
            self.tier.remove(self)


class Tier:
    """The blocks on the device, or in host memory. A block is free unless pinned or cached."""

    def __init__(self, size: int) -> None:
        self.free = list(reversed(range(size)))  # LIFO, so that a light load reuses warm memory.
        # For each block: the sequences that pin it, and the cached prefixes that refer to it.
        self.pins, self.entries = [0] * size, [0] * size
        self.available = size  # blocks that are not pinned
        self.queues = [OrderedDict[CachedBlock, None]() for _ in Priority]  # oldest first

    def pin(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if not self.pins[number]:
                self.available -= 1
            self.pins[number] += 1

    def unpin(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.pins[number] -= 1
            if not self.pins[number]:
                self.available += 1
                if not self.entries[number]:
                    self.free.append(number)

    def add(self, block: CachedBlock, number: int) -> None:
        """Cache `block` in this tier under `number`, and remove it from its previous tier."""
        self.entries[number] += 1
        if block.tier:
            block.tier.remove(block)
        block.tier, block.number = self, number
        self.queues[block.priority][block] = None

    def remove(self, block: CachedBlock) -> None:
        del self.queues[block.priority][block]
        block.tier = None
        self.entries[block.number] -= 1
        if not (self.pins[block.number] or self.entries[block.number]):
            self.free.append(block.number)

    def next_to_evict(self) -> CachedBlock | None:
        for priority, queue in enumerate(self.queues):
            unpinned = (block for block in queue if not self.pins[block.number])
            if priority in _GUESSES:
                block = min(unpinned, key=lambda block: block.saves, default=None)
            else:
                block = next(unpinned, None)
            if block:
                return block
        return None

    def admits(self, block: CachedBlock) -> bool:
        """Whether there is room for `block` without evicting one that ranks higher."""
        if self.free:
            return True
        rival = self.next_to_evict()
        return rival is not None and rival.rank <= block.rank


class Reuse(NamedTuple):
    """The cached pages that a new sequence starts from, by their index in its page table."""

    shared: Mapping[int, int] = {}  # device pages, used in place
    copied: Mapping[int, int] = {}  # a last page that the sequence will write to, if any
    swapped: Mapping[int, int] = {}  # host pages


class BlockPool:
    def __init__(self, group: CacheGroup, config: CacheConfig, commands: list[Command]) -> None:
        self.device, self.host = Tier(config.blocks(group)), Tier(config.host_blocks(group))
        self.requests = 0  # requests so far, which is how block ages are measured
        self._group, self._commands = group, commands

    def count_request(self) -> None:
        """Count a new request, and demote blocks that have long gone unused to NORMAL priority."""
        self.requests += 1
        proven = _SNAPSHOT_REQUESTS if self._group == CacheGroup.STATE else _PAGE_REQUESTS
        for tier in (self.device, self.host):
            for priority in range(Priority.ANSWER, len(Priority)):
                queue = tier.queues[priority]
                oldest = self.requests - (_GUESS_REQUESTS if priority in _GUESSES else proven)
                while queue and next(iter(queue)).used < oldest:
                    next(iter(queue)).set_priority(Priority.NORMAL)

    def touch(self, block: CachedBlock, least: Priority = Priority.NORMAL) -> None:
        block.used = self.requests
        block.set_priority(max(block.priority, least))

    def allocate(self, count: int) -> list[int]:
        """Pin and return this many device blocks. The caller knows that they are available."""
        device, host, sources, targets = self.device, self.host, [], []
        while len(device.free) < count:
            victim = device.next_to_evict()
            assert victim
            if victim.priority == Priority.SUPERSEDED or not host.admits(victim):
                victim.drop()
            elif host.free:
                sources.append(victim.number)
                targets.append(host.free.pop())
                host.add(victim, targets[-1])
            elif rival := host.next_to_evict():
                rival.drop()
        if sources:
            self._commands.append(Swap(self._group, sources, targets, to_host=True))
        numbers = [device.free.pop() for _ in range(count)]
        device.pin(numbers)
        return numbers

    def reuse(self, blocks: Mapping[int, CachedBlock], written: int | None) -> Reuse:
        """Sort a prefix's pages by where they are. The page at index `written` cannot be shared."""
        shared = {at: block.number for at, block in blocks.items() if block.tier is self.device}
        swapped = {at: block.number for at, block in blocks.items() if block.tier is self.host}
        copied = {written: shared.pop(written)} if written in shared else {}
        return Reuse(shared, copied, swapped)

    def assign(self, slot: int, indices: range, reuse: Reuse) -> list[int]:
        """Fill these entries of a slot's page table, from `reuse` and with new pages."""
        group, shared, host_pages = self._group, reuse.shared, list(reuse.swapped.values())
        self.device.pin(shared.values())
        # Otherwise `allocate` could overwrite these host pages by swapping out.
        self.host.pin(host_pages)
        new = iter(self.allocate(len(indices) - len(shared)))
        self.host.unpin(host_pages)
        table = {at: shared[at] if at in shared else next(new) for at in indices}
        # The copy goes before the swap, since its source may have become one of the new pages.
        self._commands += [CopyPage(group, page, table[at]) for at, page in reuse.copied.items()]
        if host_pages:
            pages = [table[at] for at in reuse.swapped]
            self._commands.append(Swap(group, pages, host_pages, to_host=False))
        if table:
            self._commands.append(Assign(group, slot, indices.start, list(table.values())))
        return list(table.values())
