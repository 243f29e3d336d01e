"""Any exception, restated as an error with a cause, a fix and an exit code."""

from typer import TyperException

from xrun.errors import RunError, UsageError, XrunError, first_line, lack_of_memory


def explain(error: Exception) -> XrunError:
    if isinstance(error, XrunError):
        return error
    if isinstance(error, TyperException):
        message = error.format_message()
        if "unexpected extra argument" in message:
            message += "\nPut a prompt in quotes, and name a model with --model."
        return UsageError(message)
    if shortage := lack_of_memory(error):
        return shortage
    if isinstance(error, OSError) and error.strerror:
        place = f": {error.filename}" if error.filename else ""
        return RunError(f"{error.strerror}{place}.\nRun again with --debug to see where.")
    return RunError(
        f"Unexpected {type(error).__name__}: {first_line(error)}\n"
        "Run again with --debug, and report the traceback."
    )
