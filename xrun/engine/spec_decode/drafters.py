"""Where drafts come from. A drafter serves one sequence; a network's own work is on the device."""

from collections import abc
from typing import Protocol

from xrun.engine.batch import Span
from xrun.engine.sequence import Sequence


class Drafter(Protocol):
    name: str  # Drafters of one name learn from each other's luck.
    prior: float  # the chance that a draft is right, until there is evidence
    is_free: bool  # whether it offers drafts without being ordered to

    def offer(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        """Up to `count` tokens to follow the sequence. The device has just drafted these."""

    def passes(self, depth: int) -> int:
        """How often its network runs to draft this many."""

    def behind(self) -> int:
        """How many tokens it would have to read first."""

    def order(self, span: Span) -> Span:
        """The span, with what the device needs to draft after it."""


class NgramDrafter:
    """Offers what followed the last few tokens when they occurred before."""

    is_free = True

    def __init__(self, sequence: Sequence, size: int) -> None:
        self.name, self.prior = f"{size}-gram", min(0.3 + 0.07 * size, 0.86)
        self._tokens, self._size = sequence.tokens, size
        self._after: dict[int, int] = {}  # by a run's hash, where its latest occurrence ends
        self._indexed = size

    def offer(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        tokens, size, end = self._tokens, self._size, len(self._tokens)
        if end > self._indexed:  # No loop in Python, since a prompt may be long.
            runs = zip(
                *(tokens[self._indexed - at : end - at] for at in range(size, 0, -1)), strict=True
            )
            self._after.update(zip(map(hash, runs), range(self._indexed, end), strict=True))
            self._indexed = end
        if not (first := self._after.get(hash(tuple(tokens[-size:])))):
            return ()
        return (tokens[first : first + count] * count)[:count]  # A match near the end repeats.

    def passes(self, depth: int) -> int:
        return 0

    def behind(self) -> int:
        return 0

    def order(self, span: Span) -> Span:
        return span


class HeadDrafter:
    """A network that reads the target's hidden states in every step: an MTP head, or DFlash."""

    name, prior, is_free = "head", 0.7, False

    def __init__(self, sequence: Sequence, in_blocks: bool = False) -> None:
        self._sequence, self._in_blocks = sequence, in_blocks

    def offer(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        return drafted[:count]

    def passes(self, depth: int) -> int:
        return 1 if self._in_blocks else depth

    def behind(self) -> int:
        return 0

    def order(self, span: Span) -> Span:
        return span._replace(limit=self._sequence.limit)


class ModelDrafter:
    """A model of its own. It reads the text only when it is to draft, so resting costs nothing."""

    name, prior, is_free = "model", 0.7, False

    def __init__(self, sequence: Sequence, read_pages: set[int] | None, page_size: int) -> None:
        """`read_pages` are those that it has filled. With recurrent state, none is of use."""
        self._sequence, self._read_pages, self._page_size = sequence, read_pages, page_size
        pages = 0
        while pages < sequence.length // page_size and sequence.pages[pages] in (read_pages or ()):
            pages += 1
        self._read = pages * page_size

    def offer(self, drafted: abc.Sequence[int], count: int) -> abc.Sequence[int]:
        if drafted:
            first, self._read = self._read // self._page_size, len(self._sequence.tokens)
            if self._read_pages is not None:
                self._read_pages.update(self._sequence.pages[first : self._read // self._page_size])
        return drafted[:count]

    def passes(self, depth: int) -> int:
        return depth

    def behind(self) -> int:
        return len(self._sequence.tokens) - self._read

    def order(self, span: Span) -> Span:
        if self._sequence.reading:  # The first token does not wait for it.
            return span
        return span._replace(limit=self._sequence.limit, unread=self._sequence.tokens[self._read :])
