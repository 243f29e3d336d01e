"""Files that are replaced whole, and memory that is mapped."""

import mmap
import os
import secrets
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xrun.errors import UsageError
from xrun.io.signals import unwinding_on_kill

# Without this flag Linux refuses a private mapping that is larger than memory.
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def check_writable(path: Path) -> None:
    """Raise a UsageError, before any work is done, if `path` cannot be created or replaced."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            problem = "it is not a regular file"
        elif not target.parent.is_dir():
            problem = f"there is no folder {target.parent}"
        elif target.exists() and not os.access(target, os.W_OK):
            problem = "it is read-only"
        else:
            tempfile.TemporaryFile(dir=target.parent).close()
            return
    except OSError as error:
        problem = error.strerror or str(error)
    raise UsageError(f"Cannot write {path}: {problem}. Name another file.")


@contextmanager
def replacing(path: Path, *, durable: bool = False, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, even when two processes write it at once.

    `durable` makes that hold through a power cut. An old file keeps its permissions.
    The file has no name until it is whole, so nothing stays however the process ends.
    """
    # The name is cut so that a long one stays within the file system's limit.
    partial = path.with_name(f".{path.name[-50:]}.{secrets.token_hex(4)}.part")
    with unwinding_on_kill():
        try:
            descriptor, is_named = _create(partial, mode)
            with os.fdopen(descriptor, "wb") as file:
                with suppress(FileNotFoundError):
                    os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
                yield file
                file.flush()
                if durable:
                    os.fsync(descriptor)
                if not is_named:
                    # Only with a `src_dir_fd` does Python call linkat, which follows the link.
                    os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _create(path: Path, mode: int) -> tuple[int, bool]:
    """A new file in the path's folder, and whether it has that name already."""
    with suppress(AttributeError, OSError):  # NFS and FAT have no nameless files.
        return os.open(path.parent, os.O_WRONLY | os.O_TMPFILE, mode), False
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), True


def nameless_file() -> int:
    """The descriptor of a file in memory, which ends with the last process that holds it."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("xrun")
    with tempfile.TemporaryFile() as file:  # Some Python builds leave the first out.
        return os.dup(file.fileno())
