"""Errors that name a cause and a fix. Each carries the exit code that the command line uses.

An option has a different name in each front end: --top-p in the shell, top_p in Python and in a
request's body. So an error that names an option is a `Message`, which the front end renders.
"""

import errno
import re
import resource
import warnings
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Self

KEYWORDS: dict[str, str] = {}  # Python's keyword for each flag. The declarations fill it.

_QUOTE_OR_FLAG = re.compile(
    r"""(?<!\w)(['"`])(?:\\.|[^\\\n])*?\1|(?<!\S)--?[a-z][a-z-]*(?=[.,:]?(?:\s|$))"""
)
# How torch's allocators, Level Zero and OpenCL say it. The last is from Level Zero's v1 adapter.
_OUT_OF_MEMORY = re.compile(
    r"out.of.(device.|host.)?memory|(can't|cannot) allocate memory|bad_alloc"
    r"|failed to create UR command-buffer",
    re.IGNORECASE,
)
_LONGEST_LINE = 300


class Message:
    """A template for `str.format`, and its fields.

    An option is a field that is named after its flag and has no value:
    `Message("Lower {--max-tokens} to {limit}.", limit=100)`. Text from the user goes in a field,
    never in the template. A field may hold another message or an error.
    """

    def __init__(self, template: str, /, **fields: object) -> None:
        self.template, self.fields = template, fields

    def render(self, names: Mapping[str, str]) -> str:
        """`names` has the front end's name for each flag. Any other flag stays as it is."""
        values = _Options(names)
        for name, value in self.fields.items():
            values[name] = value.render(names) if isinstance(value, Message | XrunError) else value
        return self.template.format_map(values)

    def __str__(self) -> str:
        return self.render({})


class _Options(dict[str, object]):
    def __missing__(self, flag: str) -> str:
        return flag


class XrunError(Exception):
    """Base of every error that xrun raises on purpose. `param` is the keyword at fault, if any."""

    exit_code, code = 1, "error"
    names: Mapping[str, str] = KEYWORDS  # A command empties this, for all its threads.

    def __init__(
        self, message: str | Message, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.code = param, code or self.code

    def render(self, names: Mapping[str, str]) -> str:
        """The message, with a front end's name for each option. `{}` gives the shell's flags."""
        (message,) = self.args
        return message.render(names) if isinstance(message, Message) else _spell(message, names)

    def __str__(self) -> str:
        return self.render(self.names)

    def respell(self, names: Mapping[str, str]) -> Self:
        """For a front end that has names of its own for some options."""
        self.args = (self.render(names),)
        return self


class UsageError(XrunError):
    """A bad option or input, such as a prompt that is too long."""

    exit_code, code = 2, "invalid_request"


class TooLongError(UsageError):
    """A prompt whose beginning already overfills the context, so that the rest was not read."""


class ModelError(XrunError):
    """The model cannot run here as asked: unsupported, damaged, not found or too large."""

    exit_code, code = 3, "model_error"


class TooLargeError(ModelError):
    """The plan needs more memory than the device has free."""

    excess = 0  # bytes


class RunError(XrunError):
    """A fault while running, such as non-finite values or output that cannot be written."""

    exit_code, code = 4, "run_error"


class IncompleteError(XrunError):
    """The run ended without a whole answer."""

    exit_code, code = 5, "incomplete"


class DeviceError(RunError):
    """A device or a rank failed, which ends every answer and closes the model."""


class StallError(DeviceError):
    """A step passed its deadline. The device may never answer again."""


class ResetError(DeviceError):
    """Linux reset the GPU, and this process cannot use it again."""


class XrunWarning(UserWarning):
    """A problem that the run survives. The command line shows these, and no library's."""


# Where a server gathers one request's warnings, which are for its client.
PROMPT_WARNINGS: ContextVar[list[str] | None] = ContextVar("PROMPT_WARNINGS", default=None)


def warn_about_prompt(message: str) -> None:
    if (gathered := PROMPT_WARNINGS.get()) is None:
        warnings.warn(message, XrunWarning, stacklevel=1)
    else:
        gathered.append(message)


def _spell(message: str, names: Mapping[str, str]) -> str:
    return _QUOTE_OR_FLAG.sub(lambda word: names.get(word[0], word[0]), message)


def lack_of_memory(error: Exception) -> ModelError | None:
    """The error to report, if that is what a library's exception means."""
    if isinstance(error, OSError):
        found = error.errno == errno.ENOMEM
    else:
        found = isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
    fix = "Lower --max-model-len or --max-num-seqs, try --quantization int4, or close programs."
    if found and (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        fix = f"`ulimit -v` allows {limit / 2**30:.1f} GiB, and mapped files count. Raise it."
    return ModelError(f"Out of memory.\n{fix}") if found else None


def device_fault(error: Exception) -> XrunError | None:
    """The error to report, if a library's exception means a reset GPU or a lack of memory."""
    if "ERROR_DEVICE_LOST" not in str(error):
        return lack_of_memory(error)
    return ResetError(
        "The GPU was reset, after a hang or a fault, and what it held is lost.\n"
        "Start xrun again. If that recurs, `sudo dmesg` names the cause: update Linux and the "
        "GPU's firmware and driver, or report the output of `xrun doctor --kernels`."
    )


def first_line(error: BaseException | str) -> str:
    """As much of a library's message as fits into one of ours."""
    line = str(error).strip().partition("\n")[0][:_LONGEST_LINE]
    return line or (type(error).__name__ if isinstance(error, BaseException) else "")
