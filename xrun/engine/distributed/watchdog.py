"""Runs device work on a thread of its own, so that the caller can give up on it."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]

TICK_S = 0.1
_LONGEST_LOOK_S = 1.0


class DeviceThread:
    """It has one job at a time."""

    def __init__(self) -> None:
        self._jobs, self._outcomes = (
            SimpleQueue[Callable[[], Any] | None](),
            SimpleQueue[_Outcome](),
        )
        self.ending = threading.Event()  # for a long job to look at
        # A daemon, since a stuck driver may never let it end.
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
    """How long a counter has stood still, for one who looks at it on each tick."""

    def __init__(self) -> None:
        self._count: int | None = None
        self._ticks = 0

    def note(self, count: int) -> float:
        self._ticks = self._ticks + 1 if count == self._count else 0
        self._count = count
        return self._ticks * TICK_S


class IdleTimer:
    """How long each counter has stood still, for one who looks at them now and then."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._seconds: dict[int, float] = {}
        self._looked = monotonic()

    def note(self, counts: dict[int, int]) -> dict[int, float]:
        # A long gap between two looks may be time for which the whole run was suspended.
        passed = min(monotonic() - self._looked, _LONGEST_LOOK_S)
        self._seconds = {
            key: self._seconds[key] + passed if count == self._counts.get(key) else 0.0
            for key, count in counts.items()
        }
        self._counts, self._looked = counts, monotonic()
        return self._seconds


def _work(jobs: SimpleQueue[Callable[[], Any] | None], outcomes: SimpleQueue[_Outcome]) -> None:
    while job := jobs.get():
        try:
            outcome: _Outcome = job(), None
        except BaseException as error:
            outcome = None, error
        del job  # It would keep a dropped model alive.
        outcomes.put(outcome)
        del outcome
