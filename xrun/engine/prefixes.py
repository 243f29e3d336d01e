"""What earlier sequences left in the caches, for later ones that start alike."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from xrun.engine.pages import PageAllocator

Tokens = tuple[int, ...]
_TOKENS = attrgetter("tokens")


@dataclass(eq=False)
class Node:
    """One page of a tree of prefixes. Only a full one has children."""

    tokens: Tokens
    page: int
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)  # sorted, and none starts another


class Match(NamedTuple):
    length: int = 0  # from which a sequence can go on
    shared: int = 0  # the same, had the recurrent state been kept there
    pages: Sequence[int] = ()  # that it only reads
    tail: int | None = None  # the page that it has to go on writing
    owns_tail: bool = False  # whether it may do that without a copy
    snapshot: int | None = None


class PrefixCache:
    """It keeps pages until they are needed, and gives up those that were used longest ago.

    Recurrent state cannot rewind, so with `snapshots` a prefix serves only where one was taken.
    The MTP head's entries depend on one more token than the model's: that is the `lookahead`.
    """

    def __init__(
        self, allocator: PageAllocator, page_size: int, snapshots: int, lookahead: int
    ) -> None:
        self._allocator, self._size, self._lookahead = allocator, page_size, lookahead
        self._root = Node((), -1, None)
        self._order = OrderedDict[Node, None]()  # a node comes before its parent
        self._most_snapshots = snapshots
        self._snapshots = OrderedDict[Tokens, int]()
        self._last_used: Tokens = ()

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
        if self._most_snapshots:
            reach = shared + self._lookahead
            fitting = (x for x in self._snapshots if len(x) <= reach and tokens[: len(x)] == x)
            if best := max(fitting, key=len, default=None):
                self._snapshots.move_to_end(best)
                self._last_used = best
                length, snapshot = len(best) - self._lookahead, self._snapshots[best]
            else:
                length = 0
        if not length:
            return Match(0, shared)
        whole, rest = divmod(length, self._size)
        rest += self._lookahead
        self._touch(path[: whole + bool(rest)])
        pages = [node.page for node in path[:whole]]
        if not rest:
            return Match(length, shared, pages, snapshot=snapshot)
        tail = path[whole]
        unused = len(tail.tokens) == rest and not (tail.children or self._allocator.pins[tail.page])
        return Match(length, shared, pages, tail.page, unused, snapshot)

    def insert(self, tokens: Tokens, pages: Sequence[int]) -> None:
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
                self._allocator.forget(node.page)
                node.tokens, node.page = own, page
            path.append(parent := node)
        self._touch(path)

    def new_snapshot(self, tokens: Tokens) -> int | None:
        """The number under which to save the state after these tokens, unless it is known."""
        if tokens in self._snapshots:
            self._snapshots.move_to_end(tokens)
            return None
        number = len(self._snapshots)
        if number == self._most_snapshots:
            # Many slots take many snapshots between two uses of a shared system message.
            oldest = next((x for x in self._snapshots if x != self._last_used), self._last_used)
            number = self._snapshots.pop(oldest)
        self._snapshots[tokens] = number
        return number

    def evict(self) -> None:
        """Give up a page that no sequence pins, and with it whatever follows it."""
        oldest = next(node for node in self._order if not self._allocator.pins[node.page])
        assert oldest.parent
        del (siblings := oldest.parent.children)[bisect_left(siblings, oldest.tokens, key=_TOKENS)]
        for node in (doomed := [oldest]):
            doomed += node.children
            del self._order[node]
            self._allocator.forget(node.page)

    def _touch(self, path: list[Node]) -> None:
        for node in reversed(path):
            self._order[node] = None
            self._order.move_to_end(node)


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
