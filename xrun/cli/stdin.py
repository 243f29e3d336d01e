"""Reading a prompt from a pipe or a redirected file."""

import os
import select
import stat
import sys
from pathlib import Path

from xrun.cli.terminal import Terminal
from xrun.errors import UsageError
from xrun.io.text import MAX_TEXT_BYTES, decode_text

PATIENCE_S = 3.0


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_pipe(terminal: Terminal, encoding: str, *, warn_if_empty: bool = False) -> str:
    """Return all the text on standard input, or nothing if that is a terminal or closed."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        descriptor = sys.stdin.fileno()
    except OSError:  # A program that embeds xrun may set sys.stdin to a non-file.
        return ""
    try:
        data = _read(descriptor, terminal)
    except OSError as error:
        if os.path.samestat(os.fstat(descriptor), Path(os.devnull).stat()):
            return ""  # Under nohup, standard input is /dev/null, open only for writing.
        raise UsageError(
            f"Standard input cannot be read: {error.strerror}. Pass --no-stdin to skip it."
        ) from error
    text = decode_text(data, "Standard input", encoding)
    # Do not warn of empty input under `< /dev/null`, which is a character device and not a pipe.
    if warn_if_empty and not text.strip() and not stat.S_ISCHR(os.fstat(descriptor).st_mode):
        terminal.warn(
            "The pipe was empty, and the model answers without it. If no text is meant, "
            "pass --no-stdin."
        )
    return text


def _read(descriptor: int, terminal: Terminal) -> bytes:
    data = bytearray()
    patience: float | None = PATIENCE_S
    while len(data) <= MAX_TEXT_BYTES:
        if not select.select([descriptor], [], [], patience)[0]:
            # Explain the wait, since ssh, cron and CI jobs often pass a pipe that never closes.
            terminal.warn("Waiting for standard input to end. If none is meant, pass --no-stdin.")
            patience = None
        elif chunk := os.read(descriptor, 2**20):
            data += chunk
        else:
            break
    return bytes(data)
