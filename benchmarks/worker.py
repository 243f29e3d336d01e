"""An object in a process of its own, so that engines share no threads, heap or OpenMP runtime."""

import multiprocessing
import pkgutil
import signal
from multiprocessing.connection import Connection
from typing import Any, Self

from xrun.errors import RunError, XrunError


class Worker:
    """Builds `module:Class` in a child, which sleeps on a pipe between calls."""

    def __init__(self, target: str, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._target = target
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, target, arguments))
        self._process.start()
        far_end.close()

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
        self._process.join()

    def call(self, method: str, *arguments: object) -> Any:
        self._pipe.send((method, arguments))
        return self._receive()

    def _receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except EOFError:
            self._process.join()
            raise RunError(f"{self._target} ended with status {self._process.exitcode}.") from None
        if isinstance(reply, XrunError):
            raise reply
        return reply


def _serve(pipe: Connection, target: str, arguments: tuple[object, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    try:
        instance = pkgutil.resolve_name(target)(*arguments)
        pipe.send(None)
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(instance, method)(*arguments))
    except XrunError as error:
        pipe.send(error)
    except (EOFError, BrokenPipeError):
        return
