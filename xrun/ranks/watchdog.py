"""Runs device work on a thread of its own, so that the caller can give up on it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any]]

TICK_S = 0.1


class DeviceThread:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        # A daemon, since a stuck driver may never let it end.
        self._thread = threading.Thread(target=_work, args=[self._jobs], name="xrun", daemon=True)
        self._thread.start()

    def call(self, job: Callable[[], T], tick: Callable[[], None]) -> T:
        """`tick` runs each TICK_S until the job ends, and may raise. Counting ticks, unlike
        reading a clock, leaves out the time that the process or the machine was suspended."""
        future: Future[T] = Future()
        self._jobs.put((job, future))
        while not wait([future], TICK_S).done:
            tick()
        return future.result()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def end(self, patience_s: float) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(patience_s)


class StallTimer:
    """How long a counter has stood still, for one who looks at it on each tick."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._ticks = 0

    def note(self, count: int) -> float:
        self._ticks = self._ticks + 1 if count == self._count else 0
        self._count = count
        return self._ticks * TICK_S


def _work(jobs: SimpleQueue[_Job | None]) -> None:
    while item := jobs.get():
        job, future = item
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        del item, job, future  # They would keep a dropped model alive.
