"""Keeps Ctrl-C from landing in the middle of a step's bookkeeping."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferring_interrupt() -> Iterator[None]:
    """The first Ctrl-C takes effect when the block ends, and a second one at once."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    frames: list[FrameType | None] = []

    def note(number: int, frame: FrameType | None) -> None:
        if frames:
            usual(number, frame)
        frames.append(frame)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if frames:
        usual(signal.SIGINT, frames[0])
