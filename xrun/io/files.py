"""Files that are replaced whole, and memory that is mapped."""

import mmap
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Without this flag Linux refuses a private mapping that is larger than memory.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


@contextmanager
def replacing(path: Path, *, durable: bool = False, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, even when two processes write it at once.

    `durable` makes that hold through a power cut. An old file keeps its permissions.
    """
    # The name is cut so that a long one stays within the file system's limit.
    partial = path.with_name(f".{path.name[-50:]}.{secrets.token_hex(4)}.part")
    try:
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def nameless_file() -> int:
    """The descriptor of a file in memory, which ends with the last process that holds it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("xrun")
    with tempfile.TemporaryFile() as file:  # Some Python builds leave the first out.
        return os.dup(file.fileno())
