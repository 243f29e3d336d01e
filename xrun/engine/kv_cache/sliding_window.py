"""The pages of the layers that see only a sliding window. They have a pool and a table apart."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from xrun.engine.batch import Assign, Command, CopyPage, RestorePages, SpillPages
from xrun.engine.kv_cache.page_pool import PageAllocator


@dataclass
class WindowPage:
    """What the window layers keep of one page of a prefix."""

    page: int
    count: int  # of its tokens
    rank: int  # The lowest is given up first.
    spilled: bool = False  # whether `page` is a place in host memory


class WindowPages:
    """A slot holds only the pages that its next rows see. It claims them beforehand, so that a
    prompt that has begun can always go on. A prefix serves only where its window is still kept."""

    def __init__(
        self, window: int, pages: int, host_pages: int, page_size: int, commands: list[Command]
    ) -> None:
        self.allocator, self.host = PageAllocator(pages), PageAllocator(host_pages)
        self.held: dict[int, dict[int, int]] = {}  # by slot, and by the index in its table
        self.kept: dict[Hashable, WindowPage] = {}  # by the prefix cache's node
        self._size, self._commands = page_size, commands
        self._behind = -(-(window - 1) // page_size)  # pages
        self._claims: dict[int, int] = {}
        self._unclaimed = pages

    def first(self, position: int) -> int:
        """The first page that any row of this position's page sees, so a prefix may end there."""
        return max(position // self._size - self._behind, 0)

    def claim(self, slot: int, start: int, end: int, rows: int) -> bool:
        """Room to go from one length to the other, this many rows at a time."""
        most = self._behind + 1 + -(-(rows - 1) // self._size)
        wanted = min(len(self._indices(start, end)), most)
        if (more := wanted - self._claims.get(slot, 0)) > self._unclaimed:
            return False
        self._claims[slot], self._unclaimed = wanted, self._unclaimed - more
        return True

    def resume(self, slot: int, length: int, found: Mapping[int, WindowPage], now: int) -> None:
        """Begin with a prefix's pages. One that it goes on writing is a copy."""
        held = {index: each.page for index, each in found.items() if not each.spilled}
        spilled = {index: each.page for index, each in found.items() if each.spilled}
        tail = held.pop(last := length // self._size, None)
        for each in found.values():
            each.rank = max(each.rank, now)
        self.allocator.pin(held.values())
        self.host.pin(places := list(spilled.values()))  # Making room spills other pages.
        held |= {index: self._take() for index in found if index not in held}
        self.host.unpin(places)
        self.held[slot] = held
        if tail is not None:  # It comes first, since its source may be one of the new pages.
            self._commands.append(CopyPage(tail, held[last], windowed=True))
        if places:
            self._commands.append(RestorePages([held[x] for x in spilled], places, windowed=True))
        if found:
            pages = [held[index] for index in found]
            self._commands.append(Assign(slot, min(found), pages, windowed=True))

    def slide(self, slot: int, start: int, end: int) -> None:
        """Hold what the rows at these positions see, and nothing else."""
        held, indices = self.held[slot], self._indices(start, end)
        self.allocator.unpin([held.pop(index) for index in held.keys() - indices])
        if new := {index: self._take() for index in indices[len(held) :]}:
            held |= new
            self._commands.append(Assign(slot, min(new), list(new.values()), windowed=True))

    def release(self, slot: int) -> None:
        self.allocator.unpin(self.held.pop(slot).values())
        self._unclaimed += self._claims.pop(slot)

    def keep(self, slot: int, length: int, path: Sequence[Hashable], rank: int) -> None:
        """Keep the slot's last window, with which its last token could be read again."""
        for index in self._indices(length - 1, length):
            if (page := self.held[slot].get(index)) is None:
                continue
            new = WindowPage(page, min(length - index * self._size, self._size), rank)
            old = self.kept.get(node := path[index], new)
            old.rank = new.rank = max(old.rank, rank)
            if old is new or (new.count, old.spilled) > (old.count, False):
                self.allocator.keep(page)
                self.forget(node)
                self.kept[node] = new

    def find(self, path: Sequence[Hashable], most: int) -> tuple[int, dict[int, WindowPage]]:
        """The longest of a prefix, up to `most`, whose window is kept; and that window."""
        length = whole_from = 0
        for index, node in enumerate(path):
            count = self.kept[node].count if node in self.kept else 0
            end = min(index * self._size + count, most)
            if end > index * self._size and self.first(end) >= whole_from:
                length = end
            if count < self._size:
                whole_from = index + 1
        return length, {index: self.kept[path[index]] for index in self._indices(length, length)}

    def forget(self, node: Hashable) -> None:
        if old := self.kept.pop(node, None):
            (self.host if old.spilled else self.allocator).forget(old.page)

    def _indices(self, start: int, end: int) -> range:
        return range(self.first(start), -(-end // self._size))

    def _take(self) -> int:
        while not self.allocator.free:
            node = self._least(self.allocator)
            if not self.host.available:
                self.forget(node)
                continue
            if not self.host.free:
                self.forget(self._least(self.host))
            old, place = self.kept[node], self.host.free.pop()
            self._commands.append(SpillPages([old.page], [place], windowed=True))
            self.host.keep(place)
            self.allocator.forget(old.page)
            old.page, old.spilled = place, True
        return self.allocator.take()

    def _least(self, pool: PageAllocator) -> Hashable:
        """Of the pages in this pool that nobody pins."""
        spilled = pool is self.host
        ranks = {
            node: each.rank
            for node, each in self.kept.items()
            if each.spilled == spilled and not pool.pins[each.page]
        }
        return min(ranks, key=ranks.__getitem__)
