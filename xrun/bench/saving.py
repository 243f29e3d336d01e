"""Result files: one JSON object a line, so that a file of one run is also plain JSON."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from xrun.errors import RunError, UsageError
from xrun.io.cache import fingerprint, lock
from xrun.io.files import replacing
from xrun.io.text import decode_utf8

FORMAT_VERSION = 1


@dataclass(frozen=True)
class ResultFile:
    path: Path
    append: bool

    def check(self) -> None:
        """Refuses now, before any time is spent, what `save` could not or should not write."""
        check_writable(self.path)
        count = len(self._earlier_lines())
        if count > 1 and not self.append:
            raise UsageError(
                f"{self.path} holds {count} results, which saving would erase. "
                "Add --append-result, or choose another --result-filename."
            )

    def save(self, result: Mapping[str, Any]) -> None:
        with lock(fingerprint(self.path.resolve())):  # Runs that end together must lose no line.
            lines = self._earlier_lines() if self.append else []
            write_atomically(self.path, "\n".join([*lines, json.dumps(result)]) + "\n")

    def _earlier_lines(self) -> list[str]:
        try:
            text = decode_utf8(self.path.read_bytes(), str(self.path))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from error
        lines = [line for line in text.split("\n") if line.strip()]
        if not all(map(_is_result, lines)):
            raise UsageError(
                f"{self.path} holds something other than benchmark results, one a line. "
                "Choose another --result-filename."
            )
        return lines


def default_filename(model: str, request_rate: float, append: bool) -> str:
    """A file to append to has no date in its name, so that the next run finds it."""
    name = re.sub(r"[^\w.-]+", "_", Path(model).name)
    if append:
        return f"xrun-{name}.jsonl"
    return f"xrun-{request_rate:g}qps-{name}-{datetime.now():%Y%m%d-%H%M%S}.json"


def check_writable(path: Path) -> None:
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"Cannot save to {path}: it is not a regular file. Name a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise UsageError(f"Cannot save to {path}: it is read-only. Choose another file.")
        tempfile.NamedTemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise UsageError(
            f"Cannot save to {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from error


def write_atomically(path: Path, text: str) -> None:
    """The file holds either its old contents or all of the new ones, whatever happens."""
    try:
        with replacing(path.resolve(), durable=True, mode=0o666) as file:
            file.write(text.encode())
    except OSError as error:
        raise RunError(f"Cannot save to {path}: {error.strerror}. Choose another place.") from error


def _is_result(line: str) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and "request_throughput" in value
