"""Where a step's time goes, by kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

from xrun.api import LLM
from xrun.bench.workload import BenchRequest


def profile(llm: LLM, samples: Sequence[BenchRequest]) -> dict[str, Any]:
    """A prefill chunk of the first prompt, and a decode step with a prompt in each slot."""
    plan = llm.plan
    longest = max(plan.max_model_len - plan.drafts - 2, 1)
    prompts = [sample.prompt[:longest] for sample in samples[: plan.max_num_seqs]]
    return {
        phase: [
            {
                "kernel": each.name,
                "launches": each.launches,
                "ms": 1e3 * each.seconds,
                "gb_per_s": each.bytes / each.seconds / 1e9 if each.bytes else None,
            }
            for each in sorted(kernels, key=lambda each: -each.seconds)
        ]
        for phase, kernels in llm.engine.profile(prompts).items()
    }


def profile_table(phases: Mapping[str, Any]) -> str:
    lines = []
    for phase, kernels in phases.items():
        total = sum(each["ms"] for each in kernels)
        heads = "".join(f"{head:>10}" for head in ("launches", "ms", "share", "GB/s"))
        lines += ["", f"{f'One {phase} step: {total:.2f} ms':<38}{heads}"]
        for each in kernels:
            rate = f"{each['gb_per_s']:>10.1f}" if each["gb_per_s"] else ""
            figures = f"{each['launches']:>10}{each['ms']:>10.2f}{each['ms'] / total:>10.1%}"
            lines.append(f"{each['kernel']:<38}{figures}{rate}")
    return "\n".join(lines) + "\n"
