"""What earlier sequences left in the caches, for later ones that start alike."""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from xrun.engine.batch import Command, SpillPages
from xrun.engine.kv_cache.page_pool import PageAllocator
from xrun.engine.kv_cache.sliding_window import WindowPage, WindowPages
from xrun.engine.kv_cache.snapshots import Snapshots, Tokens

_FAVOURED_REQUESTS = 16  # for which a conversation's pages outlast those used since
_TURNS, _TURN_TOKENS = 256, 32  # prompts that are remembered, and how much of each one's end
_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class Node:
    """One page of a tree of prefixes. Only a full one has children."""

    tokens: Tokens
    page: int
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)  # sorted, and none starts another
    spilled: bool = False  # whether `page` is a place in host memory


class Match(NamedTuple):
    length: int = 0  # from which a sequence can go on
    shared: int = 0  # the same, had the recurrent state or the window been kept there
    pages: Mapping[int, int] = {}  # that it can use as they are, by their index in its table
    tail: int | None = None  # a page that it has to go on writing, in a copy
    spilled: Mapping[int, int] = {}  # places in host memory, for the rest of its table
    snapshot: int | None = None
    window: Mapping[int, WindowPage] = {}


class PrefixCache:
    """It keeps pages until they are needed, and gives up those that were used longest ago:
    first to host memory, and from there for good. A conversation's go after other requests'.

    Recurrent state cannot rewind, so with `snapshots` a prefix serves only where one was taken.
    The MTP head's entries depend on one more token than the model's: that is the `lookahead`.
    """

    def __init__(
        self,
        allocator: PageAllocator,
        host: PageAllocator,
        snapshots: Snapshots,
        windows: WindowPages | None,
        page_size: int,
        lookahead: int,
        commands: list[Command],
    ) -> None:
        self._allocator, self._host, self._snapshots = allocator, host, snapshots
        self._size, self._lookahead, self._commands = page_size, lookahead, commands
        self._windows, self._root = windows, Node((), -1, None)
        # Each node is in one of these, before its parent, with the time of its last use.
        self._ordinary, self._favoured, self._spilled = (OrderedDict[Node, int]() for _ in range(3))
        self._turns = deque[tuple[int, Tokens]](maxlen=_TURNS)
        self.clock = 0  # counts requests

    def note_turn(self, tokens: Tokens) -> bool:
        """Count a request, and say whether its tokens go on from those of an earlier one.

        It does not ask the tree, which may have lost a first turn before the second proved it.
        """
        self.clock += 1
        while self._favoured:
            node, used = next(iter(self._favoured.items()))
            if self.clock - used <= _FAVOURED_REQUESTS:
                break
            self._ordinary[node] = self._favoured.pop(node)
        goes_on = any(
            length < len(tokens) and _outline(tokens, length) == outline
            for length, outline in self._turns
        )
        self._turns.append((len(tokens), _outline(tokens, len(tokens))))
        return goes_on

    def match(self, tokens: Tokens) -> Match:
        """One token is always left to read, since its logits are needed."""
        path, matched, node = list[Node](), 0, self._root
        while node.children and matched == len(path) * self._size:
            own = tokens[matched : matched + self._size]
            node, count = _nearest(node, own)
            path, matched = path + [node] * bool(count), matched + count
            if not count:
                break
        length = shared = max(min(matched - self._lookahead, len(tokens) - 1), 0)
        snapshot = None
        if self._snapshots.places:
            length = 0
            if best := self._snapshots.find(tokens, shared + self._lookahead, self.clock):
                length, snapshot = len(best.tokens) - self._lookahead, best.number
        reach, window = self._windows.find(path, length) if self._windows else (length, {})
        if not (length := reach if snapshot is None or reach == length else 0):
            return Match(0, shared)
        whole, rest = divmod(length, self._size)
        rest += self._lookahead
        self._touch(path := path[: whole + bool(rest)], favour=False)
        pages = {index: node.page for index, node in enumerate(path) if not node.spilled}
        spilled = {index: node.page for index, node in enumerate(path) if node.spilled}
        tail = None
        if whole in pages:
            last = path[whole]
            if len(last.tokens) != rest or last.children or self._allocator.pins[last.page]:
                tail = pages.pop(whole)
        return Match(length, shared, pages, tail, spilled, snapshot, window)

    def insert(self, tokens: Tokens, slot: int, pages: Sequence[int], favour: bool) -> None:
        """`tokens` include the lookahead. Their owner may go on, since it writes only beyond."""
        path, parent = [], self._root
        for first, page in zip(range(0, len(tokens), self._size), pages, strict=False):
            own = tokens[first : first + self._size]
            node, count = _nearest(parent, own)
            if count < min(len(own), len(node.tokens)) or not count:
                self._allocator.keep(page)
                node = Node(own, page, parent)
                parent.children.insert(bisect_left(parent.children, own, key=_TOKENS), node)
            elif len(tokens) - first > len(node.tokens):  # This page holds all of that one's.
                self._allocator.keep(page)
                (self._host if node.spilled else self._allocator).forget(node.page)
                self._spilled.pop(node, None)
                node.tokens, node.page, node.spilled = own, page, False
            path.append(parent := node)
        self._touch(path, favour)
        if self._windows:
            rank = self.clock + _FAVOURED_REQUESTS * favour
            self._windows.keep(slot, len(tokens) - self._lookahead, path, rank)

    def make_room(self, count: int) -> None:
        """Give up pages that no sequence pins, until this many are free."""
        pages, places = [], []
        while len(self._allocator.free) < count:
            if self._host.available and not self._host.free:
                self._drop(next(x for x in self._spilled if not self._host.pins[x.page]))
                continue
            nodes = chain(self._ordinary, self._favoured)
            node = next(x for x in nodes if not self._allocator.pins[x.page])
            if not self._host.free:
                self._drop(node)
                continue
            pages.append(node.page)
            places.append(place := self._host.free.pop())
            self._host.keep(place)
            self._forget(node)
            node.page, node.spilled, self._spilled[node] = place, True, self.clock
        if pages:
            self._commands.append(SpillPages(pages, places))

    def _drop(self, first: Node) -> None:
        """Forget a page, and with it whatever follows it."""
        assert first.parent
        del (siblings := first.parent.children)[bisect_left(siblings, first.tokens, key=_TOKENS)]
        for node in (doomed := [first]):
            doomed += node.children
            self._forget(node)
            if self._windows:
                self._windows.forget(node)

    def _forget(self, node: Node) -> None:
        del self._order_of(node)[node]
        (self._host if node.spilled else self._allocator).forget(node.page)

    def _order_of(self, node: Node) -> OrderedDict[Node, int]:
        if node.spilled:
            return self._spilled
        return self._favoured if node in self._favoured else self._ordinary

    def _touch(self, path: list[Node], favour: bool) -> None:
        for node in reversed(path):
            (order := self._order_of(node)).pop(node, None)
            (self._favoured if favour and not node.spilled else order)[node] = self.clock


def _outline(tokens: Tokens, length: int) -> Tokens:
    """Stands for this many of the tokens: the first, which carries the cache salt, and the end."""
    return tokens[:1] + tokens[max(length - _TURN_TOKENS, 0) : length]


def _nearest(parent: Node, tokens: Tokens) -> tuple[Node, int]:
    """The child that starts most like these tokens, and how many they share."""
    place = bisect_left(parent.children, tokens, key=_TOKENS)
    neighbours = parent.children[max(place - 1, 0) : place + 1]
    pairs = ((node, _common(node.tokens, tokens)) for node in neighbours)
    return max(pairs, key=lambda pair: pair[1], default=(parent, 0))


def _common(first: Tokens, second: Tokens) -> int:
    if first == second:
        return len(first)
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
