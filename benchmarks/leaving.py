"""The soak's client, a tenth of whose requests hang up."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from threading import Lock
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from xrun.bench.client import BenchClient
from xrun.bench.run import Records
from xrun.errors import RunError

LEFT = "The client hung up."
IDLE_S = 60  # for the server to free what the last clients left
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


class LeavingClient(BenchClient):
    def __init__(self, url: str) -> None:
        super().__init__(url, None)
        self._random, self._lock = random.Random(0), Lock()
        self._leavers, self._longest_wait = Counter[tuple[int, ...]](), 1.0

    def choose_leavers(self, last: Records) -> None:
        """For the next run of the same requests."""
        chosen = self._random.sample(last.traces, -(-len(last.traces) // 10))
        self._leavers = Counter(trace.sample.prompt for trace in chosen)
        waits = (trace.emissions[0] - trace.sent for trace in last.completed)
        self._longest_wait = max(waits, default=1.0)

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._lock:
            self._leavers[body["prompt"]] -= 1
            stays = self._leavers[body["prompt"]] < 0
            way, share = self._random.randrange(3), self._random.random()
        if stays:
            yield from super().stream(body)
            return
        if way == 0:  # in the answer
            with closing(super().stream(body)) as chunks:
                yield from islice(chunks, 1 + int(share * (body["max_tokens"] - 1)))
        else:  # mostly in the queue or the prompt, streaming or not
            with self.sent("/v1/completions", body | {"stream": way == 1}):
                time.sleep(share**2 * self._longest_wait)
        raise RunError(LEFT)

    def metric(self, name: str, **labels: str) -> float:
        with self.response("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [x for family in families for x in family.samples if x.name == f"vllm:{name}"]
        if not samples and name in GAUGES:
            raise RunError(f"/metrics has no vllm:{name}.")
        return sum(each.value for each in samples if labels.items() <= each.labels.items())

    def require_idle(self) -> None:
        deadline = time.monotonic() + IDLE_S
        for name in GAUGES:
            while value := self.metric(name):
                if time.monotonic() >= deadline:
                    raise RunError(f"No client is left, and vllm:{name} is still {value:g}.")
                time.sleep(0.1)
