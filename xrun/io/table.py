"""CSV and TSV as spreadsheets save them: the delimiter, the header and its columns."""

import csv
import io
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from itertools import chain, islice
from typing import NamedTuple

from xrun.errors import UsageError
from xrun.io.formulas import unguard
from xrun.io.records import NO_DELIMITER, Record, RecordReader
from xrun.io.text import MAX_TEXT_BYTES

_HEAD_LINES = 50  # among which the header stands
_DELIMITERS = ",;\t|"
_FENCE = "```"
_MOST_LISTED = 20


class HeaderRow(NamedTuple):
    line: int  # from 1
    delimiter: str
    names: list[str]


class Table(NamedTuple):
    header: HeaderRow
    records: Iterator[Record]
    reader: RecordReader


def read_table(pieces: Iterator[str], name: str, wanted: Collection[str]) -> Table:
    """The header is the first row that names all the `wanted` columns. Empty rows are left out."""
    csv.field_size_limit(MAX_TEXT_BYTES)
    lines = _lines(pieces, name)
    head = list(islice(lines, _HEAD_LINES))
    header = _find_header(head, name, wanted)
    from_header = chain(head[header.line - 1 :], lines)
    reader = RecordReader(from_header, header.delimiter, header.line, name)
    records = (each for each in reader.records() if _reach(each.cells))
    if any(each.startswith(_FENCE) for each in head[: header.line - 1]):  # Markdown's code block
        records = (each for each in records if each.cells != [_FENCE])
    header = header._replace(names=next(records).cells)
    if not header.names[1:]:
        return Table(header, records, reader)
    # Joining files repeats the header, with its byte order mark.
    again = (header.names, ["\ufeff" + header.names[0], *header.names[1:]])
    return Table(header, (each for each in records if each.cells not in again), reader)


def matching(names: Sequence[str], wanted: str) -> list[int]:
    """Where a column stands. Letter case and spacing count only among several that fit."""
    found = [at for at, each in enumerate(names) if _folded(each) == _folded(wanted)]
    return [at for at in found if names[at] == wanted] or found


def no_column(name: str, missing: str, names: Sequence[str]) -> str:
    listed = ", ".join(repr(each[:40]) for each in names[:_MOST_LISTED] if each.strip())
    close = get_close_matches(missing, [each[:100] for each in names], n=1)
    advice = f"Did you mean {{{close[0]}}}?" if close else "Name one of those in --template."
    return f"{name} has no column {missing!r}, but {listed or 'none'}.\n{advice}"


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", unguard(name)).casefold().split())


def _lines(pieces: Iterator[str], name: str) -> Iterator[str]:
    """With their ends, which may be CR, LF or both."""
    begun, size = list[str](), 0  # the line whose end has not come yet
    for piece in pieces:
        if size > MAX_TEXT_BYTES:
            raise UsageError(f"{name} has a line of over {MAX_TEXT_BYTES >> 20} MiB. Shorten it.")
        begun.append(piece)
        size += len(piece)
        if "\n" in piece or "\r" in piece:
            *whole, rest = io.StringIO("".join(begun), "").readlines()
            begun, size = [rest], len(rest)
            yield from whole
    yield from io.StringIO("".join(begun), "")


def _find_header(head: list[str], name: str, wanted: Collection[str]) -> HeaderRow:
    rows = [
        max(
            (HeaderRow(at + 1, each, _rows(head[at:], each, 1)[0]) for each in _DELIMITERS),
            key=lambda row: (sum(bool(matching(row.names, x)) for x in wanted), len(row.names)),
        )
        for at in range(len(head))
    ]
    if not any(_reach(row.names) for row in rows):
        raise UsageError(f"{name} is empty. It needs a header, and a row for each answer.")
    naming = [row for row in rows if all(matching(row.names, each) for each in wanted)]
    if not (fitting := [row for row in naming if _has_only_titles_above(row, head)]):
        likeliest = max(rows, key=lambda row: _reach(row.names))
        missing = next((x for x in wanted if not matching(likeliest.names, x)), next(iter(wanted)))
        hint = (
            f" If line {naming[0].line} is the header, put an empty row above it." if naming else ""
        )
        raise UsageError(no_column(name, missing, likeliest.names) + hint)
    header = fitting[0]
    if _reach(header.names) == 1:  # A title may read just as the column does.
        header = next((row for row in fitting if _heads_columns(row, head)), header)
    if twice := [each for each in wanted if len(matching(header.names, each)) > 1]:
        raise UsageError(f"{name} has several columns named {twice[0]!r}. Rename all but one.")
    return header if header.names[1:] else header._replace(delimiter=NO_DELIMITER)


def _has_only_titles_above(row: HeaderRow, head: list[str]) -> bool:
    """Otherwise it is a row of data, in which a cell happens to spell a column's name."""
    above = [_reach(_rows([line], row.delimiter, 1)[0]) for line in head[: row.line - 1]]
    return above[-1:] == [0] or all(each < max(_reach(row.names), 2) for each in above)


def _heads_columns(row: HeaderRow, head: list[str]) -> bool:
    widths = {len(each) for each in _rows(head[row.line - 1 :], row.delimiter, 5) if each}
    return _reach(row.names) > 1 and len(widths) == 1


def _rows(lines: list[str], delimiter: str, count: int) -> list[list[str]]:
    try:
        return list(islice(csv.reader(lines, delimiter=delimiter), count))
    except csv.Error:  # A quote that is never closed.
        return [[]]


def _reach(cells: Sequence[str]) -> int:
    """Up to the last cell that has text."""
    return max((at + 1 for at, each in enumerate(cells) if each.strip()), default=0)
