"""The models that this user keeps loaded. Each is three files in a folder that no other can open.

KEY.lock is locked for as long as its process lives. It holds the seconds to stay when idle, and
its time is that of the last use. KEY.json describes the model, and KEY.sock serves it.
"""

import fcntl
import json
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from xrun.errors import RunError, UsageError
from xrun.serve.staleness import DIGITS
from xrun.sizes import format_size

POLL_S = 0.05
# Only our own: $XRUN_RUNTIME_DIR may hold other programs' locks, and a dead one is removed.
_LOCKS = "[0-9a-f]" * DIGITS + ".lock"
_GRACE_S = 10  # for a process to end by itself, and then again after KILL


def _folder() -> Path:
    """Not $XDG_RUNTIME_DIR or $TMPDIR, which differ between one user's shells and jobs."""
    return Path(os.environ.get("XRUN_RUNTIME_DIR") or f"/tmp/xrun-{os.geteuid()}").absolute()


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return stat.S_ISDIR(found.st_mode) and (found.st_uid, found.st_mode & 0o77) == (os.geteuid(), 0)


def existing_folder() -> Path | None:
    """One that another user could have written to counts as absent."""
    with suppress(OSError):
        if _is_private(folder := _folder()):
            return folder
    return None


def make_folder() -> Path:
    folder, cause = _folder(), "it must be a folder of yours with the mode 700, and no link"
    try:
        with suppress(FileExistsError):
            folder.mkdir(0o700, parents=True)
        if _is_private(folder):
            return folder
    except OSError as error:
        cause = str(error.strerror)
    raise UsageError(
        f"A kept model's socket cannot go in {folder}: {cause}.\n"
        "Set $XRUN_RUNTIME_DIR to another folder."
    )


@dataclass(frozen=True)
class Kept:
    """The place of one model with one set of options, whether or not a process has it."""

    lock: Path

    @property
    def socket(self) -> Path:
        return self.lock.with_suffix(".sock")

    @property
    def record_file(self) -> Path:
        return self.lock.with_suffix(".json")

    @contextmanager
    def address(self) -> Iterator[str]:
        """A short name for the socket, since one may have only 107 bytes."""
        if not _is_private(self.lock.parent):  # A conversation can outlast a cleaning of /tmp.
            raise PermissionError("its folder is no longer private")
        folder = os.open(self.lock.parent, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/{self.socket.name}"
        finally:
            os.close(folder)

    def claim(self) -> int | None:
        """The lock's descriptor, unless a process has it. What a dead one left is removed."""
        descriptor = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), self.lock.stat()):  # Its holder removes it.
                self._empty()
                return descriptor
        os.close(descriptor)
        return None

    def vacate(self) -> None:
        """Only for the lock's holder."""
        self._empty()
        self.lock.unlink(missing_ok=True)

    def is_alive(self) -> bool:
        if not self.lock.exists():
            return False
        if (descriptor := self.claim()) is None:
            return True
        self.vacate()
        os.close(descriptor)
        return False

    def record(self) -> dict[str, Any]:
        """Empty for the moment before the process has written it."""
        with suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self.record_file.read_bytes()))
        return {}

    def lease(self) -> tuple[float, float]:
        """When it was last used, and the seconds that it stays after that."""
        with suppress(FileNotFoundError, ValueError):
            return self.lock.stat().st_mtime, float(self.lock.read_bytes())
        return 0.0, 0.0

    def renew(self, seconds: float | None = None) -> None:
        with suppress(FileNotFoundError):
            os.utime(self.lock)
            if seconds is not None:
                with self.lock.open("r+") as file:  # In place, and at one width, for its readers.
                    file.write(f"{seconds!r:32}")

    def retire(self) -> None:
        """The process sees its socket gone, and ends once its open answers have."""
        self.socket.unlink(missing_ok=True)

    def stop(self) -> None:
        """End it now, and wait until its memory is free."""
        while not (pid := self.record().get("pid")):
            if not self.is_alive():
                return
            sleep(POLL_S)
        # A second signal cuts open answers, and CONT wakes a process that was suspended.
        for numbers in ((signal.SIGTERM, signal.SIGINT, signal.SIGCONT), (signal.SIGKILL,)):
            with suppress(ProcessLookupError):
                for number in numbers if self._runs_as(pid) else ():
                    (os.killpg if number == signal.SIGKILL else os.kill)(pid, number)
            deadline = monotonic() + _GRACE_S
            while monotonic() < deadline:
                if not self._runs_as(pid) and not (self.is_alive() and self._names(pid)):
                    return
                sleep(POLL_S)
        raise RunError(f"Process {pid} does not end. Check `dmesg` for a fault of the device.")

    def _names(self, pid: int) -> bool:
        return self.record().get("pid") == pid

    def _runs_as(self, pid: int) -> bool:
        """The number might be another's, as after a crash or in another container."""
        with suppress(OSError):
            return self.lock.name.encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
        return False

    def _empty(self) -> None:
        self.retire()
        self.record_file.unlink(missing_ok=True)


def kept_models() -> list[Kept]:
    locks = sorted(folder.glob(_LOCKS)) if (folder := existing_folder()) else []
    return [kept for kept in map(Kept, locks) if kept.is_alive()]


def holders_of_memory() -> str:
    """A line to follow the error for a model that does not fit."""
    with suppress(OSError):
        records = [record for kept in kept_models() if (record := kept.record()).get("bytes")]
        if held := ", ".join(f"{x['model']} ({format_size(x['bytes'])})" for x in records):
            return f"\nKept loaded by `xrun chat`: {held}. `xrun stop` frees that memory."
    return ""
