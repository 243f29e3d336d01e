"""Rows made from a table or from flat JSON objects, by filling a template with their cells."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, tee
from typing import Any

from xrun.batch.rows import Cells, Row, identified, json_rows
from xrun.errors import UsageError
from xrun.io.formulas import unguard
from xrun.io.json_entries import split_entries
from xrun.io.records import RecordReader
from xrun.io.table import matching, no_column, read_table
from xrun.io.text import UTF_8, decode_stream

# Braces around a quote or a line break are text, so a template can show JSON as it is.
_FIELD = re.compile(r'\{\{(?P<text>[^{}]*)\}\}|\{(?P<column> *[^{}"\s][^{}"\n]*)\}')
# After a comment or a Markdown fence it is still JSON, whose reader names that line.
_JSON = re.compile(r'(\s*+(#|//|```).*+)*+\s*(\[\s*)?\{\s*["}]')
_OPENING = re.compile(r"[\s\[{]*")  # A pipe may bring this much before what tells JSON from CSV.
_LONGEST_OPENING = 1000
_GLANCE = 100  # objects, of which one must have each key


class RowTemplate:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = [each["column"] for each in _FIELD.finditer(text) if each["column"]]
        self.delimiter, self.header_line = ",", 1  # of the table that was read
        self._reader: RecordReader | None = None
        if not self.columns:
            raise UsageError(
                "--template names no column, so every row would ask the same.\n"
                'Put a name in single braces, as in "Classify: {text}".'
            )

    def rows(self, chunks: Iterator[bytes], name: str, encoding: str = UTF_8) -> Iterator[Row]:
        stream = decode_stream(chunks, name, encoding)
        start = next(stream, "")
        while _OPENING.fullmatch(start) and len(start) < _LONGEST_OPENING:
            if (more := next(stream, None)) is None:
                break
            start += more
        read = self._of_objects if _JSON.match(start) else self._of_table
        return read(chain([start], stream), name)

    @property
    def doubt(self) -> str:
        """A warning about the quotes of the rows read so far, if there is one."""
        return self._reader.doubt if self._reader else ""

    def _of_table(self, stream: Iterator[str], name: str) -> Iterator[Row]:
        header, records, self._reader = read_table(stream, name, self.columns)
        self.delimiter, self.header_line, width = header.delimiter, header.line, len(header.names)
        if (first := next(records, None)) is None:
            raise UsageError(f"{name} has no rows under its header, in line {header.line}.")
        for number, (line, values, as_csv) in enumerate(chain([first], records), 1):
            padding = [""] * (width - len(values))
            cells = Cells(header.names, values + padding)
            row = Row(number=number, custom_id=str(number), place=f"Line {line}", cells=cells)
            if any(each.strip() for each in values[width:]):
                cause = f"{row.place} has {len(values)} cells, and the header {width}."
                fix = f"Put quotes around a cell that holds {header.delimiter!r}."
                yield row.failed("invalid_request", f"{cause} {fix}")
            else:
                row = replace(row, cells=Cells(header.names, cells.values[:width]))
                yield self._asked(row, [*map(unguard, row.cells.values)], as_csv + padding)

    def _of_objects(self, stream: Iterator[str], name: str) -> Iterator[Row]:
        entries, again = tee(split_entries(stream, name))
        rows = zip(json_rows(entries, name), again, strict=True)
        first = list(islice(rows, _GLANCE))
        keys = list(dict.fromkeys(key for row, _ in first for key in row.value))
        if keys and (missing := [each for each in self.columns if not matching(keys, each)]):
            raise UsageError(no_column(name, missing[0], keys))
        for row, entry in chain(first, rows):
            written = parse_as_written(entry.data) if row.value else {}
            row = replace(row, cells=Cells([*written], [*map(cell_text, written.values())]))
            parsed = [*map(cell_text, row.value.values())]
            yield row if row.problem else self._asked(row, row.cells.values, parsed)

    def _asked(self, row: Row, texts: Sequence[str], parsed: Sequence[str]) -> Row:
        """The model reads `texts`. The stored digest is of the cells as CSV or JSON parses them."""
        asked = self._filled(row, texts)
        if texts == parsed:
            return asked
        return replace(asked, stored_digest=self._filled(row, parsed).digest)

    def _filled(self, row: Row, texts: Sequence[str]) -> Row:
        cells = Cells(row.cells.names, texts)
        used = {each: _cell(cells, each) for each in self.columns}
        if missing := [each for each, text in used.items() if text is None]:
            return row.failed("invalid_request", f"{row.place} has no key {missing[0]!r}.")
        if not any(text and text.strip() for text in used.values()):
            columns = " or ".join(map(repr, used))
            return row.failed("invalid_request", f"{row.place} has no text under {columns}.")

        def fill(field: re.Match[str]) -> str:
            if not field["column"]:
                return f"{{{field['text']}}}"
            return re.sub(r"\r\n?", "\n", used[field["column"]] or "")

        own = row.value.get("custom_id") or _cell(cells, "custom_id")
        value = {"prompt": _FIELD.sub(fill, self.text)} | ({"custom_id": own} if own else {})
        return identified(replace(row, value=value))


class _Number(str):
    """A JSON number as it was written: 1.10 may be a version, and a float would make it 1.1."""


def parse_as_written(text: str | bytes) -> Any:
    """JSON, for `cell_text`."""
    return json.loads(text, parse_float=_Number, parse_int=_Number)


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return _json_text(value)


def _json_text(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{_json_text(key)}: {_json_text(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json_text, value)) + "]"
    return value if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)


def _cell(cells: Cells, column: str) -> str | None:
    places = matching(cells.names, column)
    return cells.values[places[0]] if places else None
