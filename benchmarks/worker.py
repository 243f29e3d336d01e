"""An object in a process of its own, so that engines share no threads, heap or OpenMP runtime."""

import multiprocessing
import pkgutil
import signal
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from xrun.errors import RunError, XrunError


class Worker:
    """Builds `module:Class` in a child process, which sleeps on a pipe between calls.

    The class and xrun are imported from `checkout`, by default this one.
    """

    def __init__(self, target: str, *arguments: object, checkout: Path | None = None) -> None:
        # The child runs this file too, and an older checkout has no benchmarks.turns.
        from benchmarks.turns import THIS_CHECKOUT, environment_for

        self._target = target
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(far_end.fileno())],
                env=environment_for(checkout or THIS_CHECKOUT),
                pass_fds=[far_end.fileno()],
            )
        self._pipe.send((target, arguments))

    def __enter__(self) -> Self:
        try:
            self._receive()
        except BaseException as error:
            self.__exit__(type(error))
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        self._pipe.close()
        if error_type is not None:
            self._process.terminate()
        self._process.wait()

    def call(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, arguments))
        return self._receive()

    def _receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise RunError(f"{self._target} ended with status {self._process.wait()}.") from None
        if isinstance(reply, XrunError):
            raise reply
        return reply


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    try:
        target, arguments = pipe.recv()
        instance = pkgutil.resolve_name(target)(*arguments)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(instance, method)(*arguments))
    except XrunError as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError):
        return


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
