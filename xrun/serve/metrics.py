"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from time import monotonic
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from xrun.serve.request_stream import RequestStream

if TYPE_CHECKING:
    from xrun.engine.scheduler import Scheduler

_GAUGES = {
    "num_requests_running": "Requests that have a slot.",
    "num_requests_waiting": "Requests that wait for a slot or for KV cache pages.",
    "kv_cache_usage_perc": "The share of KV cache pages that running requests hold, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens of finished requests.",
    "generation_tokens": "Generated tokens of finished requests.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found in the prefix cache.",
    "spec_decode_num_draft_tokens": "Draft tokens that were verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens that were accepted.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request to its first token.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request to its end.",
}
_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self, model: str) -> None:
        self._model, self._registry = model, CollectorRegistry()
        self._gauges = self._declare(Gauge, _GAUGES)
        self._counters = self._declare(Counter, _COUNTERS)
        self._histograms = self._declare(Histogram, _HISTOGRAMS, buckets=_SECONDS)
        labels = ["model_name", "finished_reason"]
        self._ended = Counter(
            "vllm:request_success", "Finished requests.", labels, registry=self._registry
        )

    def count(self, stream: RequestStream) -> None:
        if aborted := len(stream.prompt_tokens) - len(stream.ended):
            self._ended.labels(self._model, "abort").inc(aborted)
        for each in stream.ended.values():
            reason = "stop" if each.finish_reason == "tool_calls" else each.finish_reason
            self._ended.labels(self._model, reason).inc()
            usage, drafts, rate = each.usage, each.speculation, each.timings.decode_tokens_per_s
            amounts = [usage.prompt_tokens, usage.completion_tokens]
            amounts += [usage.prompt_tokens, usage.cached_tokens]
            amounts += [drafts.drafted, drafts.accepted] if drafts else [0, 0]
            for counter, amount in zip(self._counters, amounts, strict=True):
                counter.inc(amount)
            times = each.timings.ttft_s, 1 / rate if rate else 0, monotonic() - stream.started
            for histogram, seconds in zip(self._histograms, times, strict=True):
                if seconds:
                    histogram.observe(seconds)

    def count_prompt(self, tokens: int) -> None:
        """Count an embedder's or a reranker's request, which has only a prompt."""
        self._ended.labels(self._model, "stop").inc()
        self._counters[list(_COUNTERS).index("prompt_tokens")].inc(tokens)

    def text(self, scheduler: "Scheduler") -> bytes:
        used = scheduler.kv_cache.usage
        values = len(scheduler.running), len(scheduler.waiting), used
        for gauge, value in zip(self._gauges, values, strict=True):
            gauge.set(value)
        return generate_latest(self._registry)

    def _declare(self, kind: Any, table: dict[str, str], **options: object) -> list[Any]:
        common = {"labelnames": ["model_name"], "registry": self._registry, **options}
        return [kind(f"vllm:{x}", text, **common).labels(self._model) for x, text in table.items()]
