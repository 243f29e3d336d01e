"""The threads that parse, template and tokenize, and that write responses.

Workers share the GIL with the event loop and the engine, which must win it back after every system
call and kernel launch. So heavy requests get threads apart from light ones, and only a share of
the time while anything else is being served.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from threading import Lock
from time import monotonic, sleep, thread_time
from typing import Literal, TypeVar

from xrun.answer.grammar.bounded import HeavyGrammarError, quick_only
from xrun.errors import PROMPT_WARNINGS

T = TypeVar("T")
# The kinds of job, which can be slow even for a small body. Each kind has its own threads.
Kind = Literal["text", "grammar", "pixels", "download"]

_THREADS: dict[Kind, int] = {"text": 4, "grammar": 4, "pixels": 2, "download": 16}
# A request is heavy once it has used this much CPU time, or if it has this many JSON values.
ALLOWANCE_S, MANY_VALUES = 0.1, 20_000
_SHARE = 0.2  # the share of the time that all heavy requests get together
_SLICE_S = 0.002


@dataclass(eq=False)
class Load:
    """One request's demand on the workers."""

    size: int = 0  # the size class of its body
    kind: Kind = "text"  # the default for its jobs
    values: int = 0  # JSON values in its body, or in its response
    spent_s: float = 0.0
    warnings: list[str] | None = None  # gathered here if its client asked for them

    @property
    def is_heavy(self) -> bool:
        return self.spent_s > ALLOWANCE_S or self.values > MANY_VALUES


_LOAD = ContextVar[Load]("load")


class Workers:
    def __init__(self, is_generating: Callable[[], bool]) -> None:
        self._is_generating = is_generating
        self._pools: dict[tuple[Kind, int, bool], ThreadPoolExecutor] = {}
        self._loads: set[Load] = set()
        self._lock, self._rested_at = Lock(), 0.0

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Enclose one request. The tasks that start inside share its `load`."""
        load = Load()
        token = _LOAD.set(load)
        self._loads.add(load)
        try:
            yield
        finally:
            self._loads.remove(load)
            _LOAD.reset(token)

    @property
    def load(self) -> Load:
        return _LOAD.get()

    async def run(self, job: Callable[[], T], kind: Kind | None = None) -> T:
        """Run a job off the event loop. It queues only with jobs of its kind, size and weight.

        A job that meets a heavy grammar is restarted, so it must have no side effects before that.
        """
        load = self.load
        lane = kind or load.kind, load.size, load.is_heavy
        try:
            return await self._run_in(lane, quick_only()(job))
        except HeavyGrammarError:  # Even a small schema can keep a thread waiting for seconds.
            return await self._run_in(("grammar", load.size, True), job)

    async def iterate(self, pieces: Iterator[str]) -> AsyncIterator[str]:
        """Produce each piece on a worker."""
        while (piece := await self.run(lambda: next(pieces, None), "text")) is not None:
            yield piece

    async def _run_in(self, lane: tuple[Kind, int, bool], job: Callable[[], T]) -> T:
        if lane not in self._pools:
            self._pools[lane] = ThreadPoolExecutor(_THREADS[lane[0]], "xrun-prepare")
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pools[lane], self._paced, job, self.load)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)

    def _paced(self, job: Callable[[], T], load: Load) -> T:
        """Run the job on this thread, with pauses if its request is heavy."""
        counted, due = thread_time(), monotonic() + _SLICE_S

        def rest() -> None:
            nonlocal counted, due
            before, counted = counted, thread_time()
            self._rest(load, counted - before)
            due = monotonic() + _SLICE_S

        def at_each_call(frame: object, event: object, argument: object) -> None:
            if monotonic() > due:
                rest()

        PROMPT_WARNINGS.set(load.warnings)
        # The profiler's hook can pause any Python code, but makes it several times slower.
        # With few values there is little Python to run, so a rest after the job is enough.
        if load.values > MANY_VALUES:
            sys.setprofile(at_each_call)
        try:
            return job()
        finally:
            sys.setprofile(None)
            rest()

    def _rest(self, load: Load, worked_s: float) -> None:
        """Throttle a heavy request by sleeping. Queueing could deadlock on a lock that it holds."""
        load.spent_s += worked_s
        if not (load.is_heavy and self._is_contended()):
            return
        with self._lock:
            self._rested_at = max(self._rested_at, monotonic() - worked_s) + worked_s / _SHARE
            seconds = self._rested_at - monotonic()
        sleep(max(seconds, 0))

    def _is_contended(self) -> bool:
        return self._is_generating() or not all(each.is_heavy for each in self._loads.copy())
