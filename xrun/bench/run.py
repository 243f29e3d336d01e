"""Sends requests to the engine as they arrive, and records when each token comes out."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from xrun.bench.workload import BenchRequest
from xrun.engine.request import Request, Update
from xrun.progress import Advance
from xrun.sampling import Sampling

if TYPE_CHECKING:  # A run against a server does without torch.
    from xrun.engine.loop import Loop

LONGEST_SLEEP_S = 60.0  # time.sleep overflows on the gaps of a tiny request rate


@dataclass
class Trace:
    """One request's life. Times are seconds from the start of the run."""

    sample: BenchRequest
    arrival: float
    sent: float = 0.0  # when it had both arrived and a slot
    emissions: list[float] = field(default_factory=list)  # an emission may hold several tokens
    ended: float = 0.0  # with its last token, which may have no text
    input_len: int = field(init=False)
    output_len: int = 0
    cached: int = 0
    text: str = ""  # A server gives this, and the engine gives the next two.
    tokens: list[int] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    error: str | None = "The run ended before this request did."

    def __post_init__(self) -> None:
        self.input_len = len(self.sample.prompt)


@dataclass
class Phase:
    """The steps of one kind, added up. One that reads any prompt counts as prefill."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0


class Records:
    """Only the engine's own run can tell the phases apart."""

    def __init__(self, samples: Sequence[BenchRequest], arrivals: Sequence[float]) -> None:
        self.traces = [Trace(*each) for each in zip(samples, arrivals, strict=True)]
        self.prefill, self.decode = Phase(), Phase()
        self.duration = 0.0

    @property
    def completed(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.error is None]


class BenchRun(Records):
    """Its records are whole after every step, so a run that is cut short can still report."""

    def __init__(
        self,
        samples: Sequence[BenchRequest],
        arrivals: Sequence[float],
        stop_ids: frozenset[int] = frozenset(),
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        super().__init__(samples, arrivals)
        self._stop_ids, self._clock, self._sleep = stop_ids, clock, sleep

    def drive(self, loop: "Loop", advance: Advance) -> None:
        """Runs every request, and calls `advance(1)` as each ends."""
        waiting = deque(self.traces)
        running: dict[int, Trace] = {}
        free_since = deque([0.0] * loop.engine.plan.max_num_seqs)
        updates: list[Update] = []
        start = self._clock()
        while waiting or running:
            now = self._clock() - start
            while waiting and free_since and waiting[0].arrival <= now:
                trace = waiting.popleft()
                # Not `now`: a request that arrives during a step waits on the engine from then.
                trace.sent = max(trace.arrival, free_since.popleft())
                running[loop.submit(self._request(trace.sample), updates.append)] = trace
            if not running:
                self._sleep(min(waiting[0].arrival - now, LONGEST_SLEEP_S))
                continue
            updates.clear()
            loop.step()
            self.duration = self._clock() - start
            self._count_step(updates, self.duration - now)
            for update in updates:
                trace = running[update.request_id]
                trace.updates.append(update)
                trace.cached += update.cached
                if update.tokens:
                    trace.tokens += update.tokens
                    trace.emissions.append(self.duration)
                    trace.ended, trace.output_len = self.duration, len(trace.tokens)
                if update.finish is not None:
                    trace.error = update.error
                    del running[update.request_id]
                    free_since.append(self.duration)
                    advance(1)

    def _request(self, sample: BenchRequest) -> Request:
        return Request(
            prompt=sample.prompt,
            sampling=Sampling(temperature=0),
            max_tokens=sample.output_len,
            stop_ids=self._stop_ids,
        )

    def _count_step(self, updates: list[Update], seconds: float) -> None:
        prefilled = sum(update.prefilled for update in updates)
        phase = self.prefill if prefilled else self.decode
        phase.steps += 1
        phase.tokens += prefilled or sum(len(update.tokens) for update in updates)
        phase.seconds += seconds
