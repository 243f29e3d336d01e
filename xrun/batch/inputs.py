"""Where rows come from. A file can be read again, and a pipe is read once, as it arrives."""

import hashlib
import os
import select
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from xrun.batch.rows import Row, json_rows
from xrun.errors import UsageError
from xrun.io.image_files import is_image, read_image
from xrun.io.json_entries import read_entries
from xrun.io.text import CHUNK_BYTES, read_text_file
from xrun.prompt.images.parts import with_images
from xrun.prompt.messages import join_prompt

_PATIENCE_S = 3.0
MOST_COPIED_BYTES = 2**28  # The temporary folder may be in memory, and each shard makes a copy.

Reader = Callable[[Iterator[bytes], str], Iterator[Row]]


def read_requests(chunks: Iterator[bytes], name: str, encoding: str) -> Iterator[Row]:
    """JSON Lines or a list."""
    for row in json_rows(read_entries(chunks, name, encoding), name):
        if row.number == 1 and row.problem and name.lower().endswith((".csv", ".tsv")):
            raise UsageError(
                f"{name} is a table. Say what to ask of each row, with its columns in braces:\n"
                '--template "Classify: {text}"'
            )
        yield row


class StreamSource:
    """Rows that `read` finds in a file or a pipe."""

    def __init__(
        self, descriptor: int, name: str, read: Reader, warn: Callable[[str], None]
    ) -> None:
        self.name, self._read = name, read
        self.statuses = [os.fstat(descriptor)]
        self.repeatable = stat.S_ISREG(self.statuses[0].st_mode)
        self._descriptor, self._warn = descriptor, warn
        self._version = _version(self.statuses[0])
        self._start = os.lseek(descriptor, 0, os.SEEK_CUR) if self.repeatable else 0

    def rows(self) -> Iterator[Row]:
        return self._read(self._chunks(), self.name)

    def keep(self, stack: ExitStack) -> None:
        """Copy a pipe to a temporary file, so that all of it can be checked before any is used."""
        if self.repeatable:
            return
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

        def copying() -> Iterator[bytes]:
            for chunk in self._chunks():
                copy.write(chunk)
                yield chunk

        for _ in self._read(copying(), self.name):
            pass  # Parsing refuses endless junk before it fills the disk.
        self._use(copy)

    def snapshot(self, stack: ExitStack) -> None:
        """Read a file from a copy, so that saving it during the job changes no row.

        A file that is too large, or finds no room, is read in place. A change then ends the job.
        """
        if not self.repeatable or self.statuses[0].st_size > MOST_COPIED_BYTES:
            return
        with suppress(OSError), ExitStack() as attempt:
            copy = attempt.enter_context(tempfile.TemporaryFile())
            copy.writelines(self._chunks())
            self._use(copy)
            stack.push(attempt.pop_all())

    def _use(self, copy: IO[bytes]) -> None:
        copy.flush()
        self._descriptor, self._start, self.repeatable = copy.fileno(), 0, True
        self._version = _version(os.fstat(self._descriptor))

    def _chunks(self) -> Iterator[bytes]:
        if self.repeatable:
            os.lseek(self._descriptor, self._start, os.SEEK_SET)
        elif not self._ready(_PATIENCE_S):
            self._warn(f"{self.name} is silent; waiting for rows. To read a file, pass -i FILE.")
        while True:
            self._ready(None)  # The pipe may be one that does not block.
            try:
                chunk = os.read(self._descriptor, CHUNK_BYTES)
            except OSError as error:
                raise unreadable(self.name, error) from error
            if self.repeatable and _version(os.fstat(self._descriptor)) != self._version:
                raise UsageError(
                    f"The input changed: {self.name} was written to while xrun read it.\n"
                    "Put it back as it was and pass --resume, or start again with --overwrite."
                )
            if not chunk:
                return
            yield chunk

    def _ready(self, seconds: float | None) -> bool:
        return bool(select.select([self._descriptor], [], [], seconds)[0])


def has_changed(path: Path, before: os.stat_result) -> bool:
    with suppress(OSError):
        return stat.S_ISREG(before.st_mode) and _version(path.stat()) != _version(before)
    return False


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class FileSource:
    """One row for each file. `-` is read through `read_pipe`."""

    name = "The list of files"
    repeatable = True

    def __init__(
        self,
        names: Sequence[str],
        prompt: str,
        raw: bool,
        encoding: str,
        read_pipe: Callable[[], str],
    ) -> None:
        self._names, self._prompt, self._raw, self._read_pipe = names, prompt, raw, read_pipe
        self._encoding = encoding
        self._piped: dict[str, str | UsageError] = {}
        self.statuses = []
        for name in names:
            with suppress(OSError):
                self.statuses.append(os.fstat(0) if name == "-" else Path(name).stat())

    def rows(self) -> Iterator[Row]:
        """Each file is asked what `xrun chat PROMPT < FILE` would ask, or `--image FILE`."""
        numbers = count(1)
        for name in self._names:
            try:
                if is_image(name):
                    values = _page_requests(name, self._prompt)
                elif (text := self._read(name)).strip():
                    values = {name: {"prompt": join_prompt(text, self._prompt, self._raw)}}
                else:
                    raise UsageError(f"{name} is empty. Leave it out.")
            except UsageError as error:
                row = Row(number=next(numbers), custom_id=name, place=name)
                yield row.failed("invalid_file", str(error))
            else:
                for place, value in values.items():
                    yield Row(number=next(numbers), custom_id=place, place=place, value=value)

    def _read(self, name: str) -> str:
        if name != "-" and os.path.isfile(name):  # noqa: PTH113 (it never raises)
            return read_text_file(Path(name), name, self._encoding)
        if name not in self._piped:  # Such as <(command), which can be read only once.
            try:
                self._piped[name] = (
                    self._read_pipe()
                    if name == "-"
                    else read_text_file(Path(name), name, self._encoding)
                )
            except UsageError as error:
                self._piped[name] = error
        if isinstance(found := self._piped[name], UsageError):
            raise found
        return found


def _page_requests(name: str, prompt: str) -> dict[str, dict[str, Any]]:
    """A row for each page, so that none outgrows the context. Its id is NAME, or NAME#PAGE."""
    file = read_image(Path(name))
    pages = len(file.open()) if file.page is None else 1  # A page's id names it already.
    # With the content in the row's digest, --resume notices a file that has changed.
    metadata = {"sha256": hashlib.sha256(file.data).hexdigest()}
    marks = [""] if pages == 1 else [f"#{page}" for page in range(1, pages + 1)]
    # Under ./ a name such as data:1.png is still a path.
    path = f"./{name}" if ":" in name and not name.startswith("/") else name
    return {
        name + mark: {
            "messages": [{"role": "user", "content": with_images(prompt, [path + mark])}],
            "metadata": metadata,
        }
        for mark in marks
    }


def unreadable(name: str, error: OSError) -> UsageError:
    return UsageError(f"{name} cannot be read: {error.strerror}. Check -i.")
