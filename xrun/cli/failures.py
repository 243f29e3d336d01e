"""Any exception, restated as an error with a cause, a fix and an exit code."""

import errno
import re

from typer import TyperException

from xrun.errors import ModelError, RunError, UsageError, XrunError

# How torch's allocators, Level Zero and OpenCL say it.
_OUT_OF_MEMORY = re.compile(
    r"out.of.(device.|host.)?memory|(can't|cannot) allocate memory|bad_alloc", re.IGNORECASE
)


def explain(error: Exception) -> XrunError:
    if isinstance(error, XrunError):
        return error
    if isinstance(error, TyperException):
        message = error.format_message()
        if "unexpected extra argument" in message:
            message += "\nPut a prompt in quotes, and name a model with --model."
        return UsageError(message)
    if _is_out_of_memory(error):
        return ModelError(
            "Out of memory.\n"
            "Lower --max-model-len or --max-num-seqs, try --quantization int4, or close programs."
        )
    if isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        return RunError(f"{error.strerror}{place}.\nRun again with --debug to see where.")
    summary = str(error).strip().partition("\n")[0][:300]
    return RunError(
        f"Unexpected {type(error).__name__}: {summary}\n"
        "Run again with --debug, and report the traceback."
    )


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))
