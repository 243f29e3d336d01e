"""A place in text that is still arriving, for readers that go on where they left off.

A reader is a generator, which yields when it needs more text. So a call is read once, however many
tokens it spans, and what is read cannot depend on where the tokens end.
"""

import re
from collections.abc import Generator
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

_SPACE = re.compile(r"\s*")
_REREADS = 8  # how many times its length a text may be read again after false starts


class NoCallError(Exception):
    """No more text could make this a call."""


class Cursor:
    def __init__(self) -> None:
        self.closed = False  # No more text will come.
        self.finished = False  # The model itself ended the text, so nothing was cut off.
        self.in_value = False  # The reader waits within the text of an argument.
        self._passed: list[str] = []  # the text before the window, which is kept short
        self._window, self._start, self._at = "", 0, 0
        self._reread = 0

    @property
    def position(self) -> int:
        return self._start + self._at

    def feed(self, text: str) -> None:
        if self._at:
            self._passed.append(self._window[: self._at])
        self._window, self._start, self._at = self._window[self._at :] + text, self.position, 0

    def seek(self, position: int) -> None:
        """Go to a position that has been reached before."""
        pieces = [self._window]
        while position < self._start:
            pieces.append(self._passed.pop())
            self._start -= len(pieces[-1])
        self._window, self._at = "".join(reversed(pieces)), position - self._start

    def rewind(self, position: int) -> bool:
        """As `seek`, for a way back of any length. It refuses once reading would not be linear."""
        reread = self._reread + self.position - position
        if reread > _REREADS * self.position:
            return False
        self._reread = reread
        self.seek(position)
        return True

    def since(self, position: int) -> str:
        end = self.position
        self.seek(position)
        first, self._at = self._at, end - self._start
        return self._window[first : self._at]

    def match(self, pattern: re.Pattern[str]) -> str:
        """Take what matches in the text that has arrived."""
        found = pattern.match(self._window, self._at)
        text = found[0] if found else ""
        self._at += len(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._window) and not self.closed:
            yield
        return self._window[self._at : self._at + 1]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take the longest run of a class of characters, given as `[...]*`."""
        pieces = [self.match(characters)]
        while self._at == len(self._window) and not self.closed:
            yield
            pieces.append(self.match(characters))
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, *tags: str) -> Reading[str]:
        """Take the text of a value, up to the first of the tags or the end."""
        start, pattern = self.position, re.compile("|".join(map(re.escape, tags)))
        self.in_value = True
        found = pattern.search(self._window, self._at)
        while not (found or self.closed):
            self._at = max(self._at, len(self._window) - max(map(len, tags)))
            yield
            found = pattern.search(self._window, self._at)
        self._at, self.in_value = found.start() if found else len(self._window), False
        return self.since(start)

    def at(self, *tags: str) -> Reading[str]:
        """The tag that stands right here, if any. None of them may start another."""
        while True:
            ahead = self._window[self._at : self._at + max(map(len, tags), default=0)]
            for tag in tags:
                if ahead.startswith(tag):
                    return tag
            if self.closed or not any(tag.startswith(ahead) for tag in tags):
                return ""
            yield

    def skip(self, *tags: str) -> Reading[str]:
        """Take white space and one of the tags, or else nothing."""
        start = self.position
        yield from self.space()
        tag = yield from self.at(*tags)
        self.seek(self.position + len(tag) if tag else start)
        return tag

    def sees(self, *tags: str) -> Reading[str]:
        """What `skip` would find."""
        start = self.position
        tag = yield from self.skip(*tags)
        self.seek(start)
        return tag

    def expect(self, *tags: str) -> Reading[str]:
        tag = yield from self.skip(*tags)
        if not tag:
            raise NoCallError
        return tag

    def at_end(self) -> Reading[bool]:
        """Whether nothing but white space is left."""
        start = self.position
        yield from self.space()
        following = yield from self.peek()
        self.seek(start)
        return not following

    def at_end_of_turn(self) -> Reading[bool]:
        """Whether the model has ended here by itself, which closes a call as well as a tag does."""
        return (yield from self.at_end()) and self.finished
