"""A run's records as the figures of `vllm bench serve`, and as a table."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from xrun.answer.acceptance import Acceptance
from xrun.bench.run import Records, Trace

if TYPE_CHECKING:
    from xrun.models.offload.host_experts import Traffic

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End to end",
    "slot_wait": "Wait for a slot",
}
STATISTICS: Mapping[str, Callable[[list[float]], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "std": np.std,
    "p99": lambda values: np.percentile(values, 99),
}
TOTALS = {
    "completed": "Requests completed",
    "failed": "Requests failed",
    "max_concurrency": "Slots",
    "duration": "Duration (s)",
    "total_input_tokens": "Input tokens",
    "total_cached_tokens": "Input tokens reused",
    "total_output_tokens": "Output tokens",
    "request_throughput": "Request throughput (req/s)",
    "output_throughput": "Output throughput (tok/s)",
    "total_token_throughput": "Total throughput (tok/s)",
    "prefill_tokens_per_s": "Prefill steps (tok/s)",
    "decode_tokens_per_s": "Decode steps (tok/s)",
    "weight_gb_per_s": "Weights read in decode (GB/s)",
}
DRAFTS = {
    "spec_decode_draft_tokens": "Drafted tokens",
    "spec_decode_accepted_tokens": "Accepted tokens",
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
    "tokens_per_step": "Tokens a step",
}
EXPERTS = {
    "expert_cache_hit_rate": "Expert cache hits (%)",
    "expert_bus_mb_per_token": "Over the bus (MB a token)",
}
GAINS = {"net_gain": "output_throughput", "decode_gain": "decode_tokens_per_s"}


def summarize(run: Records, bytes_per_step: int) -> dict[str, float | None]:
    """Totals and latencies cover completed requests. A figure with no data behind it is None."""
    done = run.completed
    inputs = sum(trace.input_len for trace in done)
    outputs = sum(trace.output_len for trace in done)
    summary: dict[str, float | None] = {
        "duration": run.duration,
        "completed": len(done),
        "failed": len(run.traces) - len(done),
        "total_input_tokens": inputs,
        "total_cached_tokens": sum(trace.cached for trace in done),
        "total_output_tokens": outputs,
        "request_throughput": _rate(len(done), run.duration),
        "output_throughput": _rate(outputs, run.duration),
        "total_token_throughput": _rate(inputs + outputs, run.duration),
        "prefill_tokens_per_s": _rate(run.prefill.tokens, run.prefill.seconds),
        "decode_tokens_per_s": _rate(run.decode.tokens, run.decode.seconds),
        "weight_gb_per_s": _rate(run.decode.steps * bytes_per_step / 1e9, run.decode.seconds),
    }
    latencies = {
        "ttft": [trace.emissions[0] - trace.sent for trace in done],
        "tpot": [
            (trace.ended - trace.emissions[0]) / (trace.output_len - 1)
            for trace in done
            if trace.output_len > 1
        ],
        "itl": [gap for trace in done for gap in _gaps(trace)],
        "e2el": [trace.ended - trace.sent for trace in done],
        "slot_wait": [trace.sent - trace.arrival for trace in done],
    }
    for name, seconds in latencies.items():
        for statistic, compute in STATISTICS.items():
            summary[f"{statistic}_{name}_ms"] = 1000 * float(compute(seconds)) if seconds else None
    return summary


def expert_traffic(traffic: "Traffic", tokens: int) -> dict[str, float | None]:
    """Rank 0's, prompts included."""
    moved = traffic.activation_bytes + traffic.cached_bytes + traffic.staged_bytes
    return {
        "expert_cache_hit_rate": _rate(100 * traffic.hits, traffic.hits + traffic.misses),
        "expert_bus_mb_per_token": _rate(moved / 1e6, tokens),
    }


def drafting(run: Records, method: str, positions: int) -> dict[str, Any]:
    """vLLM's figures, which leave out the steps with no draft, and tokens a step over all."""
    total = Acceptance()
    for trace in run.completed:
        for update in trace.updates:
            total.count(update, len(update.tokens))
    summary = total.summary(method, positions)
    return {
        "spec_decode_method": method,
        "spec_decode_num_drafts": total.drafting_steps,
        "spec_decode_draft_tokens": total.drafted,
        "spec_decode_accepted_tokens": summary.accepted,
        "spec_decode_acceptance_rate": _rate(100 * summary.accepted, total.drafted),
        "spec_decode_acceptance_length": _rate(
            total.drafting_steps + summary.accepted, total.drafting_steps
        ),
        "spec_decode_per_position_acceptance_rates": summary.acceptance_by_position,
        "tokens_per_step": _rate(total.tokens, total.steps),
    }


def gains(drafted: Mapping[str, Any], plain: Mapping[str, Any]) -> dict[str, Any]:
    """Speed with drafts over speed without. Below 1, drafts cost more than they bring."""
    same_load = drafted["completed"] == plain["completed"]
    ratios = {
        name: drafted[key] / plain[key] if same_load and drafted[key] and plain[key] else None
        for name, key in GAINS.items()
    }
    return {**ratios, "without_drafts": dict(plain)}


def details(
    run: Records, decode: Callable[[list[int]], object] | None = None
) -> dict[str, list[Any]]:
    """A list for each key, with an item for each request. Times are in seconds, as in vLLM."""
    traces = run.traces
    return {
        "input_lens": [trace.input_len for trace in traces],
        "output_lens": [trace.output_len for trace in traces],
        "ttfts": [trace.emissions[0] - trace.sent if trace.emissions else 0.0 for trace in traces],
        "itls": [_gaps(trace) for trace in traces],
        "slot_waits": [max(trace.sent - trace.arrival, 0.0) for trace in traces],
        "generated_texts": [decode(trace.tokens) if decode else trace.text for trace in traces],
        "errors": [trace.error or "" for trace in traces],
    }


def table(result: Mapping[str, Any]) -> str:
    lines = [f"Model    {result['model_id']}", f"Dataset  {result['dataset']}"]
    if "base_url" in result:
        lines.append(f"Server   {result['base_url']}")
    if result["status"] != "finished":
        lines.append(f"Status   {result['status']}; unfinished requests count as failed")
    lines.append("")
    lines += [f"{label:<32}{_cell(result[key])}" for key, label in TOTALS.items()]
    lines += [f"{label:<32}{_cell(result[key])}" for key, label in EXPERTS.items() if key in result]
    lines += ["", f"{'Latency (ms)':<32}" + "".join(map(_cell, STATISTICS))]
    for name, label in LATENCIES.items():
        cells = (_cell(result[f"{statistic}_{name}_ms"]) for statistic in STATISTICS)
        lines.append(f"{label:<32}{''.join(cells)}")
    return "\n".join([*lines, *_draft_lines(result), *_profile_lines(result)]) + "\n"


def _draft_lines(result: Mapping[str, Any]) -> list[str]:
    if "spec_decode_method" not in result:
        return []
    lines = ["", f"{'Drafts':<32}{_cell(result['spec_decode_method'])}"]
    lines += [f"{label:<32}{_cell(result[key])}" for key, label in DRAFTS.items()]
    for position, share in enumerate(result["spec_decode_per_position_acceptance_rates"], 1):
        if share or position == 1:  # Shares only fall, and most runs never reach the last.
            lines.append(f"{f'Accepted at position {position} (%)':<32}{_cell(100 * share)}")
    if plain := result.get("without_drafts"):
        lines += ["", f"{'Net gain':<32}" + "".join(map(_cell, ("drafts", "no drafts", "ratio")))]
        for name, key in GAINS.items():
            cells = map(_cell, (result[key], plain[key], result[name]))
            lines.append(f"{TOTALS[key]:<32}{''.join(cells)}")
    return lines


def _profile_lines(result: Mapping[str, Any]) -> list[str]:
    lines = []
    for phase, kernels in result.get("profile", {}).items():
        total = sum(each["ms"] for each in kernels)
        heads = "".join(f"{head:>10}" for head in ("launches", "ms", "share", "GB/s"))
        lines += ["", f"{f'One {phase} step: {total:.2f} ms':<38}{heads}"]
        for each in kernels:
            rate = f"{each['gb_per_s']:>10.1f}" if each["gb_per_s"] else ""
            figures = f"{each['launches']:>10}{each['ms']:>10.2f}{each['ms'] / total:>10.1%}"
            lines.append(f"{each['kernel']:<38}{figures}{rate}")
    return lines


def _cell(value: float | str | None) -> str:
    if isinstance(value, float):
        return f"{value:>12.2f}"
    return f"{'-' if value is None else value:>12}"


def _gaps(trace: Trace) -> list[float]:
    return [later - earlier for earlier, later in pairwise(trace.emissions)]


def _rate(amount: float, seconds: float) -> float | None:
    return amount / seconds if seconds else None
