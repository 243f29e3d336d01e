"""Prometheus metrics, under vLLM's names so that its dashboards work."""

from time import monotonic
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from xrun.serve.request_stream import RequestStream

if TYPE_CHECKING:
    from xrun.engine.scheduler import Scheduler

_GAUGES = {
    "num_requests_running": "Requests that have a slot.",
    "num_requests_waiting": "Requests that wait for a slot or for pages.",
    "kv_cache_usage_perc": "The share of pages that running requests hold, from 0 to 1.",
}
_COUNTERS = {
    "prompt_tokens": "Tokens in the prompts of ended requests.",
    "generation_tokens": "Tokens in the answers of ended requests.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found there.",
    "spec_decode_num_draft_tokens": "Drafts that were checked.",
    "spec_decode_num_accepted_tokens": "Drafts that were right.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request to its first token.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request to its end.",
}
_SECONDS = [digit * 10.0**power for power in range(-3, 3) for digit in (1, 2.5, 5)]


class Metrics:
    def __init__(self, model: str) -> None:
        self._model, self._registry = model, (registry := CollectorRegistry())
        label = ["model_name"]
        self._gauges = [
            Gauge(f"vllm:{name}", text, label, registry=registry).labels(model)
            for name, text in _GAUGES.items()
        ]
        self._counters = [
            Counter(f"vllm:{name}", text, label, registry=registry).labels(model)
            for name, text in _COUNTERS.items()
        ]
        self._histograms = [
            Histogram(f"vllm:{name}", text, label, registry=registry, buckets=_SECONDS).labels(
                model
            )
            for name, text in _HISTOGRAMS.items()
        ]
        self._ended = Counter(
            "vllm:request_success",
            "Ended requests.",
            [*label, "finished_reason"],
            registry=registry,
        )

    def count(self, exchange: RequestStream) -> None:
        if left := len(exchange.prompt_tokens) - len(exchange.ended):
            self._ended.labels(self._model, "abort").inc(left)
        for each in exchange.ended.values():
            reason = "stop" if each.finish_reason == "tool_calls" else each.finish_reason
            self._ended.labels(self._model, reason).inc()
            usage, drafts, rate = each.usage, each.speculation, each.timings.decode_tokens_per_s
            amounts = [usage.prompt_tokens, usage.completion_tokens]
            amounts += [usage.prompt_tokens, usage.cached_tokens]
            amounts += [drafts.drafted, drafts.accepted] if drafts else [0, 0]
            for counter, amount in zip(self._counters, amounts, strict=True):
                counter.inc(amount)
            times = each.timings.ttft_s, rate and 1 / rate, monotonic() - exchange.started
            for histogram, seconds in zip(self._histograms, times, strict=True):
                if seconds:
                    histogram.observe(seconds)

    def text(self, scheduler: "Scheduler") -> bytes:
        used = scheduler.kv_cache.usage
        values = len(scheduler.running), len(scheduler.waiting), used
        for gauge, value in zip(self._gauges, values, strict=True):
            gauge.set(value)
        return generate_latest(self._registry)
