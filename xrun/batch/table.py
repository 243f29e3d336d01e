"""The table of a job: the input's columns and rows in their order, with the answers beside them."""

import csv
import io
import json
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import IO, Any

from xrun.batch.rows import Row
from xrun.batch.template import cell_text, parse_as_written
from xrun.errors import RunError, UsageError
from xrun.fields import Object
from xrun.io.files import check_writable, replacing
from xrun.io.formulas import guard, guard_input
from xrun.io.table import matching

_OWN_HEADER = re.compile(rb"\xef\xbb\xbf[^\r]*[,;\t]error(_\d+)?\r\n")
_CUT = "The token limit cut this answer short. --max-tokens raises it."
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl")


def check_table(
    path: Path,
    output: Path | None,
    inputs: Iterable[os.stat_result],
    overwrite: bool,
    resumes: bool,
) -> None:
    """Refuse now what would fail, or destroy something, after all the work."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    if path.suffix.lower() in _NOT_TEXT or str(path) == "-":
        problem = "it must be a CSV or TSV file"
    elif output and target == Path(os.path.realpath(output)):
        problem = "-o names it too"
    elif target.exists() and any(os.path.samestat(target.stat(), each) for each in inputs):
        problem = "it is the input"
    elif (
        target.exists()
        and target.stat().st_size
        and not (overwrite or (resumes and _is_ours(target)))
    ):
        problem = "it exists, and only --overwrite or the resumed job that wrote it replaces it"
    else:
        return
    raise UsageError(f"Cannot write {path}: {problem}. Name another --table.")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_OWN_HEADER.match(file.read(2**16)))


def write_table(
    path: Path,
    rows: Callable[[], Iterator[Row]],
    results: IO[bytes],
    schema: Object | None,
    delimiter: str,
) -> int:
    """Give the number of cells that would have opened as formulas.

    Rows are read twice and results are found by their offsets, so memory holds one of each.
    """
    offsets, fields = _offsets(results), list((schema or {}).get("properties") or ())
    # JSON objects may differ in their keys, and a CSV may repeat a name.
    remaining = rows()
    names = [name for row in islice(remaining, 1) for name in row.cells.names]
    later = dict.fromkeys(name for row in remaining for name in row.cells.names)
    for name in names:
        later.pop(name, None)
    names += later
    added: list[str] = []
    for name in [*(fields or ["answer"]), "error"]:
        spellings = chain([name], (f"{name}_{number}" for number in count(2)))
        added.append(next(each for each in spellings if not matching([*names, *added], each)))

    def lines() -> Iterator[tuple[Sequence[str], Sequence[str], Sequence[str]]]:
        """The input's cells, xrun's own, and any that a faulty row has beyond the header."""
        yield names, added, ()
        for row in rows():
            results.seek(offsets[row.number])
            own, values = row.cells
            by_name = dict(zip(own, values, strict=False))
            cells = values[: len(own)] if own == names else [by_name.get(x, "") for x in names]
            answer = _answer(json.loads(results.readline()), schema is not None, fields)
            yield cells, answer, values[len(own) :]

    guarded = 0
    delimiter = "\t" if path.suffix.lower() == ".tsv" else ";" if delimiter == ";" else ","
    try:
        with replacing(Path(os.path.realpath(path)), durable=True, mode=0o666) as file:
            # Without the byte order mark, Excel reads UTF-8 as the local code page.
            text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
            writer = csv.writer(text, delimiter=delimiter)
            for cells, own, extra in lines():
                safe = [*map(guard_input, cells), *map(guard, own), *map(guard_input, extra)]
                writer.writerow(safe)
                guarded += sum(map(str.__ne__, safe, chain(cells, own, extra)))
            text.detach()
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror}. Fix that, then pass --resume."
        ) from error
    return guarded


def _offsets(results: IO[bytes]) -> "array[int]":
    """Where each row's result begins, by the row's number."""
    offsets, at = array("q"), results.seek(0)
    for line in results:
        if line.strip():
            number = json.loads(line)["xrun"]["row"]
            offsets.extend([0] * (number + 1 - len(offsets)))
            offsets[number] = at
        at += len(line)
    return offsets


def _answer(result: dict[str, Any], is_json: bool, fields: list[str]) -> list[str]:
    choice = result["response"]["body"]["choices"][0] if result["response"] else {}
    error = _CUT if choice.get("finish_reason") == "length" else ""
    if result["error"]:
        error = result["error"]["message"]
    message = choice.get("message", {})
    answer = message.get("content") or message.get("tool_calls")
    if is_json:
        with suppress(ValueError, TypeError):  # It was cut short, or is a list of tool calls.
            answer = parse_as_written(answer or "")
    values = [answer.get(each) if isinstance(answer, dict) else None for each in fields]
    return [*map(cell_text, values or [answer]), error]
