"""The soak's client, a tenth of whose requests hang up."""

import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from threading import Lock
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from xrun.bench.run import BenchRun
from xrun.client import Client, UnreachableError
from xrun.errors import RunError

LEFT = "The client hung up."
IDLE_S = 60  # for the server to free what the last clients left
SHORTEST_WAIT_S = 0.01  # A timeout of zero would send no request at all.
GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


class LeavingClient(Client):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._random, self._lock = random.Random(0), Lock()
        self._leavers, self._longest_wait = Counter[tuple[int, ...]](), 1.0

    def choose_leavers(self, last: BenchRun) -> None:
        """Choose the requests that will hang up when `last` is run again."""
        chosen = self._random.sample(last.traces, -(-len(last.traces) // 10))
        self._leavers = Counter(trace.sample.prompt for trace in chosen)
        waits = (trace.emissions[0] - trace.sent for trace in last.completed)
        self._longest_wait = max(waits, default=1.0)

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._lock:
            self._leavers[body["prompt"]] -= 1
            stays = self._leavers[body["prompt"]] < 0
            way, share = self._random.randrange(3), self._random.random()
        if stays:
            yield from super().stream(path, body)
            return
        if way == 0:  # Hang up during the answer.
            with closing(super().stream(path, body)) as chunks:
                yield from islice(chunks, 1 + int(share * (body["max_tokens"] - 1)))
        else:  # Hang up in the queue or during prefill, streaming or not.
            patience = max(share**2 * self._longest_wait, SHORTEST_WAIT_S)
            end, body = time.monotonic() + patience, body | {"stream": way == 1}
            with suppress(UnreachableError), self.send(path, body, silence_s=patience):
                time.sleep(max(end - time.monotonic(), 0))
        raise RunError(LEFT)

    def metric(self, name: str, **labels: str) -> float:
        with self.send("/metrics") as response:
            families = text_string_to_metric_families(response.text())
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
