"""Rows made from a table or from flat JSON objects, by filling a template with their cells."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from xrun.batch.rows import Cells, Row, identified, json_rows
from xrun.errors import UsageError
from xrun.io.json_entries import split_entries
from xrun.io.table import matching, no_column, read_table
from xrun.io.text import UTF_8, decode_stream

# Braces around a quote or a line break are text, so a template can show JSON as it is.
_FIELD = re.compile(r'\{\{(?P<text>[^{}]*)\}\}|\{(?P<column> *[^{}"\s][^{}"\n]*)\}')
_JSON = re.compile(r'\s*(\[\s*)?\{\s*["}]')
_GLANCE = 100  # objects, of which one must have each key


class RowTemplate:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = [each["column"] for each in _FIELD.finditer(text) if each["column"]]
        self.delimiter, self.header_line = ",", 1  # of the table that was read
        if not self.columns:
            raise UsageError(
                "--template names no column, so every row would ask the same.\n"
                'Put a name in single braces, as in "Classify: {text}".'
            )

    def rows(self, chunks: Iterator[bytes], name: str, encoding: str = UTF_8) -> Iterator[Row]:
        stream = decode_stream(chunks, name, encoding)
        start = next(stream, "")
        read = self._of_objects if _JSON.match(start) else self._of_table
        return read(chain([start], stream), name)

    def _of_table(self, stream: Iterator[str], name: str) -> Iterator[Row]:
        header, records = read_table(stream, name, self.columns)
        self.delimiter, self.header_line, width = header.delimiter, header.line, len(header.names)
        if (first := next(records, None)) is None:
            raise UsageError(f"{name} has no rows under its header, in line {header.line}.")
        for number, (line, values) in enumerate(chain([first], records), 1):
            cells = Cells(header.names, values + [""] * (width - len(values)))
            row = Row(number=number, custom_id=str(number), place=f"Line {line}", cells=cells)
            if any(each.strip() for each in values[width:]):
                cause = f"{row.place} has {len(values)} cells, and the header {width}."
                fix = f"Put quotes around a cell that holds {header.delimiter!r}."
                yield row.failed("invalid_request", f"{cause} {fix}")
            else:
                yield self._filled(replace(row, cells=Cells(header.names, cells.values[:width])))

    def _of_objects(self, stream: Iterator[str], name: str) -> Iterator[Row]:
        rows = json_rows(split_entries(stream, name), name)
        first = list(islice(rows, _GLANCE))
        keys = list(dict.fromkeys(key for row in first for key in row.value))
        if keys and (missing := [each for each in self.columns if not matching(keys, each)]):
            raise UsageError(no_column(name, missing[0], keys))
        for row in chain(first, rows):
            row = replace(row, cells=Cells([*row.value], [*map(cell_text, row.value.values())]))
            yield row if row.problem else self._filled(row)

    def _filled(self, row: Row) -> Row:
        used = {each: _cell(row.cells, each) for each in self.columns}
        if missing := [each for each, text in used.items() if text is None]:
            return row.failed("invalid_request", f"{row.place} has no key {missing[0]!r}.")
        if not any(text and text.strip() for text in used.values()):
            columns = " or ".join(map(repr, used))
            return row.failed("invalid_request", f"{row.place} has no text under {columns}.")

        def fill(field: re.Match[str]) -> str:
            if not field["column"]:
                return f"{{{field['text']}}}"
            return re.sub(r"\r\n?", "\n", used[field["column"]] or "")

        own = row.value.get("custom_id") or _cell(row.cells, "custom_id")
        value = {"prompt": _FIELD.sub(fill, self.text)} | ({"custom_id": own} if own else {})
        return identified(replace(row, value=value))


def cell_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _cell(cells: Cells, column: str) -> str | None:
    places = matching(cells.names, column)
    return cells.values[places[0]] if places else None
