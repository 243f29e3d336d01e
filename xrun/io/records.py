"""Lines cut into rows of cells.

Spreadsheets quote the cells of a TSV as they do a CSV's. Databases, `cut` and `awk` quote nothing,
so there a quote is text. The rows show which kind a file is.
"""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xrun.errors import UsageError

NO_DELIMITER = "\0"  # for one column, whose commas a spreadsheet may leave unquoted
_MAY_BE_UNQUOTED = ("\t", "|", NO_DELIMITER)
_MOST_HELD = 1000  # rows that wait for a later one to show whether their quotes are text


class Record(NamedTuple):
    line: int
    cells: list[str]
    as_csv: list[str]  # the same cells under CSV's rules, which take outer quotes off


class RecordReader:
    """`lines` begin with the header, which is line number `line`, and keep their ends."""

    def __init__(self, lines: Iterator[str], delimiter: str, line: int, name: str) -> None:
        self._lines, self._delimiter, self._line, self._name = lines, delimiter, line, name
        self._put_back = deque[str]()
        self._width, self._row_end = 0, ""  # as the header has them
        # Whether the file's writer quotes cells. None until a row shows it.
        self._quotes: bool | None = None if delimiter in _MAY_BE_UNQUOTED else True
        self._splits_only = False  # once a row has broken CSV's rules
        self.doubt = ""  # a warning, if a row could be read in two ways

    def records(self) -> Iterator[Record]:
        held: list[Record] = []
        for record in self._read():
            held.append(record)
            if self._quotes is None and held[0].cells != held[0].as_csv and len(held) < _MOST_HELD:
                continue
            yield from map(self._settled, held)
            held = []
        yield from map(self._settled, held)

    def _settled(self, record: Record) -> Record:
        return record if self._quotes is False else record._replace(cells=record.as_csv)

    def _read(self) -> Iterator[Record]:
        while True:
            taken, cells = self._next_row()
            if not taken:
                return
            self._weigh(taken, cells)
            plain = self._split(taken[0])
            if self._splits_only or cells is None:
                self._put_back.extendleft(reversed(taken[1:]))
                taken, cells = taken[:1], plain
            # Both readings are possible where they differ by their quotes alone.
            both = len(taken) == 1 and len(plain) == len(cells)
            yield Record(self._line, plain if both else cells, cells)
            if not self._width:
                self._width, self._row_end = len(cells), _line_end(taken[-1])
            self._line += len(taken)

    def _next_row(self) -> tuple[list[str], list[str] | None]:
        """The lines of one row under CSV's rules, and its cells, or None if it breaks the rules."""
        taken: list[str] = []

        def take() -> str:
            if taken and self._splits_only:
                return ""
            line = self._put_back.popleft() if self._put_back else next(self._lines, "")
            taken.extend(filter(None, [line]))
            return line

        try:
            reader = csv.reader(iter(take, ""), delimiter=self._delimiter, strict=True)
            return taken, next(reader, [])
        except csv.Error:
            return taken, None

    def _weigh(self, taken: list[str], cells: list[str] | None) -> None:
        """Learn from a row whether the file quotes its cells."""
        if self._splits_only or (cells is not None and '"' not in taken[0]):
            return
        plain = self._split(taken[0])
        if cells is None:
            if self._quotes or len(plain) > self._width:
                raise UsageError(
                    f"In the row at line {self._line} of {self._name}, a cell begins with a quote "
                    "and does not end with one.\n"
                    "Put the whole cell in quotes, and double those inside it."
                )
            self._stop_quoting()
        elif self._delimiter not in _MAY_BE_UNQUOTED:
            return
        elif len(taken) > 1:
            self._weigh_joined(taken, cells)
        elif len(plain) == self._width > len(cells) and not self._quotes:
            self._stop_quoting()
        elif self._quotes is None:
            if plain == cells:  # A writer that quotes would have quoted this row's quote.
                self._quotes = False
            elif len(plain) > len(cells) or _doubles_quotes(plain, cells) or not self._width:
                self._quotes = True

    def _weigh_joined(self, taken: list[str], cells: list[str]) -> None:
        """CSV's rules join these lines into one row, but each may be a row of its own."""
        # Spreadsheets end a row with CRLF, and a line within a cell with LF.
        if _line_end(taken[0]) != self._row_end:
            self._quotes = True
            return
        rows = [self._split(each) for each in taken if each.strip()]
        widths = [len(row) for row in rows]
        like_rows = (
            max(widths) == self._width > 1
            and widths.count(self._width) * 2 > len(widths)
            and all(row[0] for row in rows[1:])  # Indented code begins its lines with tabs.
        )
        encloses_delimiters = sum(widths) - len(widths) >= len(cells)
        quotes = self._quotes or any('"' in cell for cell in cells)
        if like_rows and not quotes:
            self._stop_quoting()
        elif like_rows or (not quotes and (encloses_delimiters or self._width == 1)):
            self.doubt = self.doubt or (
                f"Lines {self._line} to {self._line + len(taken) - 1} of {self._name} were read as "
                "one row, since quotes enclose them. If they are several, put quotes around the "
                "first such cell, and double those inside it."
            )
        else:
            self._quotes = True

    def _stop_quoting(self) -> None:
        self._quotes, self._splits_only = False, True
        self.doubt = (
            f"Line {self._line} of {self._name} has a quote that encloses no cell, so quotes were "
            "read as text and each line as a row."
        )

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self._delimiter)


def _line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _doubles_quotes(plain: Sequence[str], cells: Sequence[str]) -> bool:
    return any('"' in cell and cell != text for text, cell in zip(plain, cells, strict=True))
