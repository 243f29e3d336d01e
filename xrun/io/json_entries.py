"""JSON Lines or one JSON list, cut into entries as it arrives. Memory holds one entry at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from xrun.errors import UsageError
from xrun.io.json_input import MAX_DEPTH, MAX_JSON_BYTES, parse_json
from xrun.io.text import decode_json_chunks

CHUNK_BYTES = 2**18
# An entry beyond the limits is skipped, unless it is so far beyond that it may never end.
_ENDLESS_SIZE, _ENDLESS_DEPTH = 4 * MAX_JSON_BYTES, 100 * MAX_DEPTH

_SPACE = re.compile(r"[\s\ufeff]*+")  # Joining files leaves byte order marks in the middle.
_MARK = re.compile(r'[\[\]{},"]')
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)
_LIST_AMONG_LINES = re.compile(r"\[[^\n]*\][ \t\r]*+\n\s*+\{")


@dataclass(frozen=True)
class Entry:
    unit: str  # "Line", or "Entry" in a list
    number: int  # from 1; blank lines count
    text: str  # cut soon after the limit

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def parse(self, name: str) -> Any:
        if len(self.text) > MAX_JSON_BYTES:
            raise UsageError(f"{name} is longer than {MAX_JSON_BYTES / 2**20:g} MiB. Shorten it.")
        return parse_json(self.text, name)


def read_entries(chunks: Iterator[bytes], name: str) -> Iterator[Entry]:
    """A bad entry raises only when it is parsed. This raises when no later one can be found."""
    texts = decode_json_chunks(chunks, name)
    blank_lines = size = 0
    for text in texts:
        start = _end_of(_SPACE, text, 0)
        blank_lines += text.count("\n", 0, start)
        if start < len(text):
            break
        if (size := size + len(text)) > _ENDLESS_SIZE:
            raise UsageError(f"{name} holds only blank space. Pass JSON Lines or a JSON list.")
    else:
        return
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if text[start] == "[" and not _LIST_AMONG_LINES.match(text, start):
        yield from _ListReader(text[start:], texts, blank_lines + 1, name).entries()
    else:
        yield from _lines(itertools.chain([text[start:]], texts, ["\n"]), blank_lines + 1, name)


def _lines(texts: Iterator[str], number: int, name: str) -> Iterator[Entry]:
    line = _Gathered()
    for text in texts:
        *ends, rest = text.split("\n")
        for end in ends:
            if whole := line.finish(end):
                yield Entry("Line", number, whole)
            number += 1
        line.add(rest, f"Line {number} of {name}")


class _Gathered:
    """The pieces of an entry that spans chunks."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._size = 0

    def add(self, piece: str, name: str) -> None:
        if self._size <= MAX_JSON_BYTES + CHUNK_BYTES:
            self._pieces.append(piece)
        self._size += len(piece)
        if self._size > _ENDLESS_SIZE:
            raise UsageError(
                f"{name} is far longer than the limit of {MAX_JSON_BYTES / 2**20:g} MiB. "
                "Put each object on a line of its own."
            )

    def finish(self, piece: str) -> str:
        whole, is_cut = "".join([*self._pieces, piece]), self._size > MAX_JSON_BYTES
        self._pieces, self._size = [], 0
        return whole if is_cut else whole[_end_of(_SPACE, whole, 0) :].rstrip()


class _ListReader:
    """Finds a list's own commas without parsing, so that a bad element spoils only itself."""

    def __init__(self, text: str, texts: Iterator[str], line: int, name: str) -> None:
        self._text, self._texts, self._at = text, texts, 0
        self._line, self._name = line, name
        self._number = 1
        self._decoder = json.JSONDecoder()

    def entries(self) -> Iterator[Entry]:
        while self._open_list():
            closed = False
            while not closed:
                text, closed = self._element()
                if text:
                    yield Entry("Entry", self._number, text)
                    self._number += 1

    def _open_list(self) -> bool:
        while (start := _end_of(_SPACE, self._text, self._at)) == len(self._text):
            self._at = start
            if not self._refill():
                return False
        self._at = start + 1
        if self._text[start] != "[":
            raise self._invalid("text follows its list", "Keep one list, or one object a line.")
        return True

    def _element(self) -> tuple[str, bool]:
        """The text up to the list's next comma or its end, and whether it was the end."""
        element, start, depth, in_string = _Gathered(), self._at, 0, False
        with suppress(ValueError, RecursionError):  # Most are whole and valid, and C is faster.
            self._at = self._decoder.raw_decode(self._text, _end_of(_SPACE, self._text, start))[1]
        while True:
            if in_string:
                self._at = _end_of(_STRING_BODY, self._text, self._at)
                if self._text.startswith('"', self._at):
                    self._at, in_string = self._at + 1, False
                    continue
            elif found := _MARK.search(self._text, self._at):
                self._at, mark = found.end(), found[0]
                if not depth and mark in ",]":
                    return element.finish(self._text[start : found.start()]), mark == "]"
                depth = max(depth + (mark in "[{") - (mark in "]}"), 0)
                if depth > _ENDLESS_DEPTH:
                    raise self._invalid(f"it nests far beyond {MAX_DEPTH} levels", "Flatten it.")
                in_string = mark == '"'
                continue
            else:
                self._at = len(self._text)
            element.add(self._text[start : self._at], f"Entry {self._number} of {self._name}")
            start = 0
            if not self._refill():
                raise self._invalid(
                    f"it ends inside entry {self._number}", "Check that the file is whole."
                )

    def _refill(self) -> bool:
        """Keeps what is unread, which is at most a backslash that waits for its letter."""
        if (more := next(self._texts, None)) is None:
            return False
        self._line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return True

    def _invalid(self, cause: str, fix: str) -> UsageError:
        line = self._line + self._text.count("\n", 0, self._at)
        return UsageError(f"{self._name} is not valid JSON: {cause}, at line {line}. {fix}")


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start
