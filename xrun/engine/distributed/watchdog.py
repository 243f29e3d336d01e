"""Runs device work on a thread of its own, so that the caller can give up on it."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]

TICK_S = 0.1


class DeviceThread:
    """Runs one job at a time."""

    def __init__(self) -> None:
        self._jobs = SimpleQueue[Callable[[], Any] | None]()
        self._outcomes = SimpleQueue[_Outcome]()
        self.ending = threading.Event()  # A long job polls this.
        # The thread is a daemon, since a stuck driver may never let it end.
        self._thread = threading.Thread(
            target=_work, args=[self._jobs, self._outcomes], name="xrun", daemon=True
        )
        self._thread.start()

    def start(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def result(self, tick: Callable[[], None]) -> Any:
        """`tick` runs each TICK_S until the job ends, and may raise. Counting ticks, unlike
        reading a clock, leaves out the time that the process or the machine was suspended."""
        while True:
            try:
                value, error = self._outcomes.get(timeout=TICK_S)
                break
            except Empty:
                pass
            tick()
        if error:
            raise error
        return value

    def call(self, job: Callable[[], T]) -> T:
        self.start(job)
        value: T = self.result(lambda: None)
        return value

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def end(self, patience_s: float) -> None:
        self.ending.set()
        self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(patience_s)


class StallTimer:
    def __init__(self) -> None:
        self._count: int | None = None
        self._ticks = 0.0

    def note(self, count: int, ticks: float = 1) -> float:
        """The seconds for which a counter has not changed. `ticks` passed since the last call."""
        self._ticks = self._ticks + ticks if count == self._count else 0
        self._count = count
        return self._ticks * TICK_S


def _work(jobs: SimpleQueue[Callable[[], Any] | None], outcomes: SimpleQueue[_Outcome]) -> None:
    while job := jobs.get():
        try:
            outcome: _Outcome = job(), None
        except BaseException as error:
            outcome = None, error
        del job  # A job or an outcome would keep a dropped model alive.
        outcomes.put(outcome)
        del outcome
