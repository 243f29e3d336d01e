"""The folder that keeps what is slow to make: compiled kernels, packed weights and tokenizers."""

import hashlib
import inspect
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from xrun.errors import RunError, UsageError
from xrun.io.files import replacing

KERNELS, WEIGHTS = "kernels", "weights"  # its two parts
DRIVER = "gpu-driver"  # a folder among the kernels, in which the driver keeps their machine code

_DIGEST_BYTES = hashlib.sha256().digest_size
_DEFAULT_LIMIT_GIB = 64
_LOCK_WAIT_S = 40
_SPARE_DISK = 2 << 30
_ABANDONED_AFTER_S = 3600
# Only files of these names are ever removed, since the folder may be one of the user's own.
_ENTRY = re.compile(r".*[0-9a-f]{24}(\.[a-z]+)?(\.\w+\.part)?")


@dataclass(frozen=True)
class CacheEntry:
    path: Path
    size: int
    used: float

    def description(self) -> dict[str, str]:
        """The model and the format of packed weights."""
        with suppress(OSError, ValueError, KeyError, TypeError), self.path.open("rb") as file:
            header = json.loads(file.readline(1 << 16))
            if self.path.suffix != ".part":
                return {key: str(header[key]) for key in ("model", "format")}
        return {"model": self.path.name, "format": "unfinished or damaged"}


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "xrun")
    folder = Path(os.environ.get("XRUN_CACHE") or usual)
    try:
        return folder.expanduser()
    except RuntimeError as error:  # as for a container's nameless user
        raise UsageError(
            f"The cache {folder} is in a home folder that does not exist. "
            "Set XRUN_CACHE to a folder's full path."
        ) from error


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@contextmanager
def lock(key: str) -> Iterator[None]:
    """Lets processes take turns. Nobody waits long, and work goes on where there are no locks."""
    from filelock import FileLock

    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError, UsageError):
            stack.enter_context(FileLock(cache_folder() / KERNELS / f"{key}.lock", _LOCK_WAIT_S))
        yield


def store(path: Path, content: bytes) -> None:
    """Keep an entry if the folder allows it. A full or read-only cache only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(content).digest() + content)


def read(path: Path) -> bytes | None:
    """What `store` kept, or None if it is absent or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def cached(name: str, facts: object, work_out: Callable[[], object]) -> Any:
    """A slow answer of transformers', as it reads back from JSON.

    It may depend on `facts`, on the libraries' versions, and on the file that defines `work_out`.
    """
    versions = [metadata.version(each) for each in ("transformers", "tokenizers")]
    path, code = None, Path(inspect.getfile(work_out)).read_bytes()
    with suppress(UsageError):  # With no folder, it is worked out each time.
        path = cache_folder() / KERNELS / f"{name}-{fingerprint(facts, versions, code)}"
    if not (text := path and read(path)):
        text = json.dumps(work_out(), default=lambda other: None).encode()
        if path:
            store(path, text)
    return json.loads(text)


def entries(part: str) -> list[CacheEntry]:
    """The most recently used first."""
    found = []
    folder = cache_folder() / part
    own = [path for path in folder.glob("*") if _ENTRY.fullmatch(path.name)]
    for path in (*own, *(folder / DRIVER).rglob("*")):
        with suppress(OSError):
            if path.is_file():
                status = path.stat()
                found.append(CacheEntry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: -entry.used)


def remove_entries(found: list[CacheEntry]) -> None:
    for entry in found:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            raise RunError(
                f"Cannot remove {entry.path}: {error.strerror}.\nCheck the folder's permissions."
            ) from error


def weights_limit() -> int:
    value = os.environ.get("XRUN_CACHE_GIB") or str(_DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"\d{1,9}(\.\d+)?", value):
        raise UsageError(
            f"XRUN_CACHE_GIB is {value!r}. Set it to a number, or to 0 to keep nothing."
        )
    return int(float(value) * 2**30)


def make_room(size: int) -> bool:
    """Drop the packed weights that were used longest ago, until `size` more bytes fit."""
    (cache_folder() / WEIGHTS).mkdir(parents=True, exist_ok=True)
    kept = []
    for entry in entries(WEIGHTS):
        if entry.path.suffix != ".part":
            kept.append(entry)
        elif time.time() - entry.used > _ABANDONED_AFTER_S:
            entry.path.unlink(missing_ok=True)
    used = sum(entry.size for entry in kept)
    room = min(weights_limit(), used + shutil.disk_usage(cache_folder()).free - _SPARE_DISK)
    if size > room:
        return False
    while used + size > room:
        oldest = kept.pop()
        oldest.path.unlink(missing_ok=True)
        used -= oldest.size
    return True
