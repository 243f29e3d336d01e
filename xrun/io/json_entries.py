"""JSON Lines or one JSON list, cut into entries as it arrives. Memory holds one entry at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from xrun.errors import UsageError, first_line
from xrun.io.json_input import MAX_DEPTH, MAX_JSON_BYTES, parse_json, too_deep
from xrun.io.text import UTF_8, decode_stream, refuse_binary

# An entry beyond the limit is skipped, unless it is so far beyond that it may never end.
_ENDLESS_BYTES = 4 * MAX_JSON_BYTES
_LIMIT = f"the limit of {MAX_JSON_BYTES / 2**20:g} MiB"
_BLANK = b" \t\r\n\xef\xbb\xbf"  # Joining files leaves byte order marks in the middle.
_LONE_CR = re.compile(rb"(?<=\})\s*+(?<=\r)(?=\{)")  # No one JSON value holds this.
_LIST_AMONG_LINES = re.compile(rb"\[[^\n]*\][ \t\r]*+\n\s*+\{")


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
        return parse_json(refuse_binary(self.data.decode("utf-8-sig"), name), name)


def read_entries(chunks: Iterator[bytes], name: str, encoding: str = UTF_8) -> Iterator[Entry]:
    return split_entries(decode_stream(chunks, name, encoding), name)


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
    if not start.startswith(b'{"'):  # In JSON Lines, a NUL spoils only its row.
        refuse_binary(start[:4096].decode(errors="ignore"), name)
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
    import ijson

    # The C backend spoils half a surrogate pair, which scraped conversations hold.
    parse = ijson.get_backend("python").basic_parse
    file = SimpleNamespace(read=lambda size: next(stream, b"") if size else b"")
    builder, depth, number = ijson.ObjectBuilder(), 0, 1
    try:
        for event, value in parse(file, multiple_values=True, use_float=True):
            before, depth = depth, depth + event.startswith("start") - event.startswith("end")
            if depth > MAX_DEPTH + 1:
                raise too_deep(f"Entry {number} of {name}")
            if before and depth:
                builder.event(event, value)
                if depth == 1:
                    text = json.dumps(builder.value, ensure_ascii=False)
                    yield Entry("Entry", number, text.encode(errors="backslashreplace"))
                    builder, number = ijson.ObjectBuilder(), number + 1
            elif not event.endswith("array"):
                raise ValueError("text follows its list")
    except (ijson.JSONError, ValueError) as error:
        raise UsageError(
            f"{name} is not valid JSON, in entry {number}: {first_line(error)[:80]}.\n"
            "Check that it holds one whole list, or put each object on a line of its own."
        ) from error
