"""Errors that name a cause and a fix. Each carries the exit code that the command line uses."""

import errno
import re

# How torch's allocators, Level Zero and OpenCL say it.
_OUT_OF_MEMORY = re.compile(
    r"out.of.(device.|host.)?memory|(can't|cannot) allocate memory|bad_alloc", re.IGNORECASE
)
_LONGEST_LINE = 300


class XrunError(Exception):
    """Base of every error that xrun raises on purpose."""

    exit_code = 1


class UsageError(XrunError):
    """A bad option or input, such as a prompt that is too long."""

    exit_code = 2


class ModelError(XrunError):
    """The model cannot run here as asked: unsupported, damaged, not found or too large."""

    exit_code = 3


class RunError(XrunError):
    """A fault while running, such as non-finite values or output that cannot be written."""

    exit_code = 4


class IncompleteError(XrunError):
    """The run ended without a whole answer."""

    exit_code = 5


class DeviceError(RunError):
    """A device or a rank failed, which ends every answer and closes the model."""


class StallError(DeviceError):
    """A step passed its deadline. The device may never answer again."""


class XrunWarning(UserWarning):
    """A problem that the run survives. The command line shows these, and no library's."""


def lack_of_memory(error: Exception) -> ModelError | None:
    """The error to report, if that is what a library's exception means."""
    if isinstance(error, OSError):
        found = error.errno == errno.ENOMEM
    else:
        found = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
    fix = "Lower --max-model-len or --max-num-seqs, try --quantization int4, or close programs."
    return ModelError(f"Out of memory.\n{fix}") if found else None


def first_line(error: BaseException | str) -> str:
    """As much of a library's message as fits into one of ours."""
    line = str(error).strip().partition("\n")[0][:_LONGEST_LINE]
    return line or (type(error).__name__ if isinstance(error, BaseException) else "")
