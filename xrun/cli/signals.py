"""Lets a command save its work or clean up when it is killed, or its terminal closes."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def unwinding_on_kill() -> Iterator[None]:
    """The signal still ends the process, but only once the block has unwound."""
    with _unwinding_on(signal.SIGTERM), _unwinding_on(signal.SIGHUP):
        yield


@contextmanager
def _unwinding_on(number: signal.Signals) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(number) != signal.SIG_DFL:  # as under nohup
        yield
        return
    received = False

    def unwind(*_: object) -> None:
        nonlocal received
        if not received:  # A closing terminal may send two.
            received = True
            raise SystemExit(128 + number)

    signal.signal(number, unwind)
    try:
        yield
    finally:
        if signal.getsignal(number) is unwind:  # A failure under torchrun sets it aside.
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(number)


@contextmanager
def kill_as_interrupt() -> Iterator[None]:
    """`kill` or a closed terminal must clean up as Ctrl-C does. nohup's choice is respected."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
