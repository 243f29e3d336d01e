"""JSON Lines or one JSON list, cut into entries as it arrives. Memory holds one entry at a time."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from xrun.errors import UsageError
from xrun.io.json_input import MAX_DEPTH, MAX_JSON_BYTES, parse_json, too_deep
from xrun.io.text import UTF_8, binary_error, decode_stream

# An entry beyond the limit is skipped, unless it is so far beyond that it may never end.
_ENDLESS_BYTES = 4 * MAX_JSON_BYTES
_LIMIT = f"the limit of {MAX_JSON_BYTES / 2**20:g} MiB"
_BLANK = b" \t\r\n\xef\xbb\xbf"  # Joining files leaves byte order marks in the middle.
_LONE_CR = re.compile(rb"(?<=\})\s*+(?<=\r)(?=\{)")  # No one JSON value holds this.
_LIST_AMONG_LINES = re.compile(rb"\[[^\n]*\][ \t\r]*+\n\s*+\{")
_OPEN_STRING = rb'"(?:[^"\\]++|\\.)*+'
# Text and whole strings, up to a bracket, a comma, or the end of a piece within a string.
_RUN = re.compile(
    rb'(?P<run>(?:[^][{},"]++|%s")*+(?:%s(?P<escape>\\?))?)(?P<mark>[][{},])?'
    % (_OPEN_STRING, _OPEN_STRING),
    re.DOTALL,
)
_ELEMENT = b"element"  # in place of a mark, after an object or a list that has just ended


@dataclass(frozen=True)
class Entry:
    unit: str  # "Line", or "Entry" in a list
    number: int  # from 1; blank lines count
    data: bytes

    @property
    def place(self) -> str:
        return f"{self.unit} {self.number}"

    def parse(self, name: str) -> Any:
        if len(self.data) > MAX_JSON_BYTES:
            raise UsageError(f"{name} is longer than {_LIMIT}. Shorten it.")
        if b"\0" in self.data:
            raise binary_error(name)
        return parse_json(self.data.decode("utf-8-sig"), name)


def read_entries(chunks: Iterator[bytes], name: str, encoding: str = UTF_8) -> Iterator[Entry]:
    return split_entries(decode_stream(chunks, name, encoding, allow_nul=True), name)


def split_entries(texts: Iterator[str], name: str) -> Iterator[Entry]:
    """A bad line raises only when it is parsed. This raises when no later entry can be found."""
    size = 0  # since the last entry

    def bounded() -> Iterator[bytes]:
        nonlocal size
        for piece in map(str.encode, texts):
            if (size := size + len(piece)) > _ENDLESS_BYTES:
                raise UsageError(
                    f"{name} has a row far longer than {_LIMIT}. "
                    "Put each object on a line of its own."
                )
            yield piece

    stream, head, start = bounded(), [], b""
    while not start and (piece := next(stream, b"")):
        head.append(piece)
        start = piece.lstrip(_BLANK)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if b"\0" in start[:4096] and not start.startswith(b'{"'):  # There it spoils only its row.
        raise binary_error(name)
    if start.startswith(b"[") and not _LIST_AMONG_LINES.match(start):
        entries = _elements(itertools.chain([start], stream), name)
    else:
        entries = _lines(itertools.chain(head, stream, [b"\n"]))
    for entry in entries:
        size = 0
        yield entry


def _lines(stream: Iterator[bytes]) -> Iterator[Entry]:
    begun, number = list[bytes](), 0
    for piece in stream:
        *ends, rest = piece.split(b"\n")
        for end in ends:
            whole, begun = b"".join([*begun, end]), []
            for line in _LONE_CR.split(whole) if b"\r{" in whole else [whole]:
                number += 1
                if line.strip(_BLANK):
                    yield Entry("Line", number, line.strip())
        begun.append(rest)


def _elements(stream: Iterator[bytes], name: str) -> Iterator[Entry]:
    """The elements as they were written. Several lists may follow each other."""
    parts, depth, number, previous = list[bytes](), 0, 1, b""
    for text, mark in _up_to_marks(stream):
        parts.append(text)
        before = depth
        depth += (mark in (b"[", b"{")) - (mark in (b"]", b"}"))
        if depth > MAX_DEPTH + 1:
            raise too_deep(f"Entry {number} of {name}")
        if max(before, depth) > 1:
            parts.append(mark)
        if not mark or depth > 1:
            continue
        data, parts = b"".join(parts).strip(_BLANK), []
        if not before:
            if data or mark != b"[":
                raise _broken_list(name, number, "text follows its list")
        elif before == 1 and mark == b"}":
            raise _broken_list(name, number, "a brace closes nothing")
        elif not data:
            if previous != _ELEMENT and previous + mark != b"[]":
                raise _broken_list(name, number, "a value is missing")
        elif previous == _ELEMENT:
            raise _broken_list(name, number, "a comma is missing")
        else:
            yield _checked(Entry("Entry", number, data), name)
            number += 1
        previous = _ELEMENT if before > 1 else mark
    if depth:
        raise _broken_list(name, number, "the list does not end")
    if b"".join(parts).strip(_BLANK):
        raise _broken_list(name, number, "text follows its list")


def _up_to_marks(stream: Iterator[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Runs of text, each with the bracket or comma after it, if any. Strings hide those."""
    begun = b""  # A string that a piece leaves open is opened again before the next.
    for piece in stream:
        text, start, at = begun + piece, len(begun), 0
        while True:
            match = _RUN.match(text, at)
            assert match
            yield text[start : match.end("run")], match["mark"] or b""
            if not match["mark"]:
                break
            start = at = match.end()
        begun = b'"' + match["escape"] if match["escape"] is not None else b""


def _checked(entry: Entry, name: str) -> Entry:
    """After an element that is no JSON, the brackets cannot be trusted to part the others."""
    if len(entry.data) <= MAX_JSON_BYTES:
        try:
            entry.parse("it")
        except UsageError as error:
            reason = str(error).removeprefix("it is not valid JSON: ").rstrip(".")
            raise _broken_list(name, entry.number, reason) from error
    return entry


def _broken_list(name: str, number: int, reason: str) -> UsageError:
    return UsageError(
        f"{name} is not valid JSON, in entry {number}: {reason[:80]}.\n"
        "Check that it holds one whole list, or put each object on a line of its own."
    )
