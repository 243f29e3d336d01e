"""What each kind of cache group holds for a prefix. Their `BlockPool`s do the evicting."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from xrun.engine.batch import Command
from xrun.engine.kv_cache.block_pool import BlockPool, CachedBlock, Priority, Reuse
from xrun.models.cache_config import CacheConfig, CacheGroup

Tokens = tuple[int, ...]
_TOKENS = attrgetter("tokens")


@dataclass(eq=False, kw_only=True)
class WindowPage(CachedBlock):
    count: int  # how many of the page's positions are filled


@dataclass(eq=False, kw_only=True)
class Node(CachedBlock):
    """A full-attention page in the tree of cached prefixes. Only a full page has children."""

    tokens: Tokens = ()
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)  # sorted; none is a prefix of another
    window: WindowPage | None = None  # the window layers' page for the same tokens

    def drop(self) -> None:
        """Drop this page, and all pages that continue its prefix."""
        assert self.parent
        siblings = self.parent.children
        del siblings[bisect_left(siblings, self.tokens, key=_TOKENS)]
        doomed = [self]
        for node in doomed:
            doomed += node.children
            node.children = []  # This breaks the reference cycle.
            CachedBlock.drop(node)
            if node.window:
                node.window.drop()

    def nearest_child(self, tokens: Tokens) -> tuple["Node", int]:
        """The child with the longest common prefix with `tokens`, and that prefix's length."""
        place = bisect_left(self.children, tokens, key=_TOKENS)
        neighbours = self.children[max(place - 1, 0) : place + 1]
        pairs = ((child, _common_length(child.tokens, tokens)) for child in neighbours)
        return max(pairs, key=lambda pair: pair[1], default=(self, 0))


class FullAttentionGroup(BlockPool):
    """Full-attention pages. A sequence pins all of its pages. Cached prefixes form a tree."""

    def __init__(self, config: CacheConfig, commands: list[Command]) -> None:
        super().__init__(CacheGroup.FULL, config, commands)
        self.root, self._size = Node(), config.page_size

    def match(self, tokens: Tokens) -> tuple[list[Node], int]:
        """The pages of the longest cached prefix of `tokens`, and its length."""
        path, node, matched = [], self.root, 0
        for first in range(0, len(tokens), self._size):
            node, count = node.nearest_child(tokens[first : first + self._size])
            if count:
                path.append(node)
            matched += count
            if count < self._size:
                break
        return path, matched

    def resume(self, path: Sequence[Node], length: int, lookahead: int) -> Reuse:
        """How a sequence reuses the first `length` positions of a matched path."""
        whole, rest = divmod(length, self._size)
        rest += lookahead
        written = None
        if rest:
            # A partial last page can be extended in place if nothing else depends on its end.
            last = path[whole]
            in_use = last.tier is self.device and self.device.pins[last.number]
            if in_use or last.children or len(last.tokens) != rest:
                written = whole
        used = path[: whole + 1] if rest else path[:whole]
        for node in reversed(used):
            self.touch(node)
        return self.reuse(dict(enumerate(used)), written)

    def insert(self, tokens: Tokens, pages: Sequence[int], priority: Priority) -> list[Node]:
        """Cache a sequence's pages. The sequence may go on, since it writes only past `tokens`."""
        path, parent = [], self.root
        for first, page in zip(range(0, len(tokens), self._size), pages, strict=False):
            own = tokens[first : first + self._size]
            node, count = parent.nearest_child(own)
            if count < min(len(own), len(node.tokens)) or not count:
                node = Node(tokens=own, parent=parent)
                parent.children.insert(bisect_left(parent.children, own, key=_TOKENS), node)
                self.device.add(node, page)
            elif len(tokens) - first > len(node.tokens):  # The new page extends this node.
                node.tokens = own
                self.device.add(node, page)
            path.append(node)
            parent = node
        for node in reversed(path):  # In this order, children are evicted before their parents.
            self.touch(node, priority)
        return path


class SlidingWindowGroup(BlockPool):
    """A slot pins only the pages that its next rows attend to.

    A slot reserves its greatest need beforehand, so a prefill that has begun can always finish.
    """

    def __init__(self, config: CacheConfig, commands: list[Command]) -> None:
        super().__init__(CacheGroup.WINDOW, config, commands)
        self.tables: dict[int, dict[int, int]] = {}  # by slot, then by index in the page table
        self._config, self._size = config, config.page_size
        self._behind = config.pages_for(config.window - 1)
        self._reserved: dict[int, int] = {}  # by slot
        self._unreserved = config.window_pages

    def first(self, position: int) -> int:
        """The index of the first page that any row in the page of `position` attends to."""
        return max(position // self._size - self._behind, 0)

    def reserve(self, slot: int, start: int, end: int, rows: int) -> bool:
        """Try to reserve the pages to go from length `start` to `end`, in steps of `rows`."""
        wanted = min(len(self._indices(start, end)), self._config.window_pages_for(rows))
        more = wanted - self._reserved.get(slot, 0)
        if more > self._unreserved:
            return False
        self._reserved[slot] = wanted
        self._unreserved -= more
        return True

    def match(self, path: Sequence[Node], most: int) -> int:
        """The greatest length along `path`, up to `most`, whose whole window is still cached."""
        length = complete_from = 0
        for index, node in enumerate(path):
            count = node.window.count if node.window and node.window.tier else 0
            end = min(index * self._size + count, most)
            if end > index * self._size and self.first(end) >= complete_from:
                length = end
            if count < self._size:
                complete_from = index + 1
        return length

    def resume(self, slot: int, path: Sequence[Node], length: int) -> None:
        """Give a slot the cached window of the prefix of this length."""
        indices, pages = self._indices(length, length), {}
        for index in indices:
            page = path[index].window
            assert page
            # Do not renew higher priorities: a conversation's next turn needs a later window.
            if page.priority == Priority.NORMAL:
                self.touch(page)
            pages[index] = page
        reuse = self.reuse(pages, written=length // self._size)
        self.tables[slot] = dict(zip(indices, self.assign(slot, indices, reuse), strict=True))

    def slide(self, slot: int, start: int, end: int) -> None:
        """Pin the pages that the rows from `start` to `end` attend to, and no others."""
        table, indices = self.tables[slot], self._indices(start, end)
        self.device.unpin([table.pop(index) for index in table.keys() - indices])
        if new := indices[len(table) :]:
            table.update(zip(new, self.assign(slot, new, Reuse()), strict=True))

    def release(self, slot: int) -> None:
        self.device.unpin(self.tables.pop(slot).values())
        self._unreserved += self._reserved.pop(slot)

    def insert(self, slot: int, length: int, path: Sequence[Node], priority: Priority) -> None:
        """Cache the window of the slot's last token, which a repeated prompt computes again."""
        table = self.tables[slot]
        for index in self._indices(length - 1, length):
            if index not in table:
                continue
            node, count = path[index], min(length - index * self._size, self._size)
            if not (node.window and node.window.tier):
                node.window = WindowPage(count=0)
            page = node.window
            if count > page.count or (count == page.count and page.tier is self.host):
                page.count = count
                self.device.add(page, table[index])
            self.touch(page, priority)

    def _indices(self, start: int, end: int) -> range:
        return range(self.first(start), -(-end // self._size))


@dataclass(eq=False, kw_only=True)
class Snapshot(CachedBlock):
    tokens: Tokens
    turn: int  # where its turn's messages end in `tokens`; 0 for a prefix that prompts share


class RecurrentGroup(BlockPool):
    """Recurrent state cannot be rewound, so a prefix is reusable only where it has a snapshot."""

    def __init__(self, config: CacheConfig, commands: list[Command]) -> None:
        super().__init__(CacheGroup.STATE, config, commands)
        self._snapshots: list[Snapshot] = []

    def match(self, tokens: Tokens, most: int) -> Snapshot | None:
        """The longest snapshot of a prefix of `tokens`, up to a length of `most`."""
        fitting = (
            each
            for each in self._snapshots
            if each.tier and len(each.tokens) <= most
            if _agree(tokens, each.tokens, len(each.tokens))
        )
        best = max(fitting, key=lambda each: len(each.tokens), default=None)
        if best:
            self.touch(best, Priority.SHARED)
        return best

    def insert(self, new: Snapshot, resumed_from: int) -> bool:
        """Give `new` a block, unless it is cached already or is not worth one.

        Snapshots of earlier turns are superseded, except the one of length `resumed_from`:
        this request may only ask for a title, or its message may yet be edited.
        """
        self._snapshots = [each for each in self._snapshots if each.tier]
        length, is_cached = len(new.tokens), False
        for each in self._snapshots:
            is_earlier = 0 < each.turn < new.turn and len(each.tokens) != resumed_from
            if len(each.tokens) == length and _agree(each.tokens, new.tokens, length):
                self.touch(each, new.priority)
                each.turn, is_cached = min(each.turn, new.turn), True
            elif is_earlier and _agree(each.tokens, new.tokens, each.turn):
                each.set_priority(Priority.SUPERSEDED)
        # A snapshot after an answer is optional, since its turn has one before the answer.
        is_optional = 0 < new.turn < length
        if is_cached or (is_optional and not self.device.admits(new)):
            return False
        (number,) = self.allocate(1)
        self.device.add(new, number)
        self.device.unpin([number])
        self.touch(new)
        self._snapshots.append(new)
        return True


def _common_length(first: Tokens, second: Tokens) -> int:
    if first == second:
        return len(first)
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _agree(first: Tokens, second: Tokens, length: int) -> bool:
    """Whether the first `length` tokens are equal. Long prompts often differ only at the end."""
    end = slice(max(length - 16, 0), length)
    return first[end] == second[end] and first[:length] == second[:length]
