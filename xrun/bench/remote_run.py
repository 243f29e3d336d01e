"""Sends requests to a server as they arrive, and records when each piece of text comes back."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

from xrun.bench.client import BenchClient
from xrun.bench.run import LONGEST_SLEEP_S, Records, Trace
from xrun.bench.workload import BenchRequest
from xrun.errors import RunError
from xrun.progress import Advance

Body = Callable[[BenchRequest], dict[str, Any]]


class RemoteRun(Records):
    """A thread for each slot. No record changes once `drive` has returned or raised."""

    def __init__(self, samples: Sequence[BenchRequest], arrivals: Sequence[float]) -> None:
        super().__init__(samples, arrivals)
        self.lacks_usage = False
        self._start, self._over, self._lock = 0.0, Event(), Lock()

    def drive(self, client: BenchClient, body: Body, slots: int, advance: Advance) -> None:
        """Runs every request, and calls `advance(1)` as each ends."""
        waiting, ended = deque(enumerate(self.traces)), SimpleQueue[Exception | None]()

        def take() -> tuple[int, Trace] | None:
            with self._lock:
                return waiting.popleft() if waiting and not self._over.is_set() else None

        def fill_slot() -> None:
            try:
                while taken := take():
                    self._send(*taken, client, body)
                    ended.put(None)
            except Exception as error:
                ended.put(error)

        self._start = time.perf_counter()
        try:
            for _ in range(min(slots, len(self.traces))):
                Thread(target=fill_slot, daemon=True).start()
            for _ in self.traces:
                if error := ended.get():
                    raise error
                advance(1)
        finally:
            with self._lock:
                self._over.set()
            client.hang_up()

    def _now(self) -> float:
        return time.perf_counter() - self._start

    def _send(self, index: int, planned: Trace, client: BenchClient, body: Body) -> None:
        request = body(planned.sample)
        while (early := planned.arrival - self._now()) > 0:
            if self._over.wait(min(early, LONGEST_SLEEP_S)):
                return
        trace = Trace(planned.sample, planned.arrival, sent=self._now(), error=None)
        try:
            self._read(trace, client, request)
        except RunError as error:
            trace.error = str(error)
        with self._lock:
            if not self._over.is_set():
                self.traces[index], self.duration = trace, self._now()

    def _read(self, trace: Trace, client: BenchClient, request: dict[str, Any]) -> None:
        usage, finish = None, None
        for chunk in client.stream(request):
            usage = chunk.get("usage") or usage
            match chunk.get("choices"):
                case [dict(choice), *_]:
                    # A role, a keep-alive or the reason for stopping comes with no text.
                    if (text := choice.get("text")) and isinstance(text, str):
                        trace.text += text
                        trace.emissions.append(self._now())
                    if not finish and (finish := choice.get("finish_reason")):
                        trace.ended = self._now()
        if finish in (None, "", "error", "abort"):
            raise RunError(f"The stream from {client.url} ended before the answer did.")
        trace.emissions = trace.emissions or [trace.ended]  # Not every token has text.
        match usage:
            case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
                trace.input_len, trace.output_len = read, written
            case _:
                trace.output_len, self.lacks_usage = len(trace.emissions), True
        match usage:
            case {"prompt_tokens_details": {"cached_tokens": int(cached)}}:
                trace.cached = cached
