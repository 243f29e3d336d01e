"""Experts in host memory, on ShareGPT prompts: cache hits, the bytes that cross, and the cost.

A second queue on the CPU stands in for the GPU, so the hits and bytes hold for a GPU, but no times.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import markdown_row, markdown_table, positive
from benchmarks.rows import EXPERTS_MODEL
from benchmarks.turns import seconds_of, take_turns
from xrun.api import LLM
from xrun.engine.engine import Engine
from xrun.engine.request import Request
from xrun.models.families import open_model
from xrun.models.offload.host_experts import Traffic
from xrun.options import EngineOptions
from xrun.plan import Plan
from xrun.sampling import Sampling

LONGEST_PROMPT = 96


def read_prompts(path: Path, llm: LLM, count: int) -> list[list[int]]:
    chats = (each["conversations"] for each in json.loads(path.read_bytes()))
    firsts = (turns[0]["value"] for turns in chats if turns and turns[0]["from"] == "human")
    encoded = (llm.encode(text) for text in firsts if len(text) < 4 * LONGEST_PROMPT)
    return [each for each in encoded if len(each) <= LONGEST_PROMPT][:count]


def decode(engines: list[Engine], prompt: list[int], tokens: int) -> list[list[float]]:
    """The seconds of each decode step, for each engine. The engines take turns step by step."""
    request = Request(prompt=tuple(prompt), max_tokens=tokens + 1, sampling=Sampling(temperature=0))
    for engine in engines:
        host = engine.runner.program.host
        before = host and replace(host.traffic)
        engine.add(request)
        engine.step()
        if host and before:  # Only decoding counts.
            host.traffic = before
    sides = {engine: partial(seconds_of, engine.step) for engine in engines}
    return list(take_turns(sides, tokens).values())


def with_cache(plan: Plan, cached: int) -> Plan:
    assert plan.host_weights
    return replace(plan, host_weights=replace(plan.host_weights, cached_experts=cached))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sharegpt", type=Path, help="a ShareGPT file")
    parser.add_argument("--model", default=EXPERTS_MODEL)
    parser.add_argument("--cached", type=int, nargs="+", default=[0, 8, 16, 24], help="of a layer")
    parser.add_argument("--prompts", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=96, help="of each answer")
    options = parser.parse_args()
    whole = EngineOptions(
        model=options.model,
        device="cpu",
        quantization="int8",
        max_model_len=LONGEST_PROMPT + options.tokens + 1,
        max_num_seqs=1,
        enable_prefix_caching=False,
    )
    llm, split = LLM(whole), LLM(replace(whole, n_cpu_moe=2**20)).plan
    plans = [llm.plan, *(with_cache(split, each) for each in options.cached)]
    engines = [Engine(plan, open_model(options.model)) for plan in plans]
    prompts = read_prompts(options.sharegpt, llm, options.prompts)
    rounds = [decode(engines, prompt, options.tokens) for prompt in prompts]
    plain, *others = ([x for each in own for x in each] for own in zip(*rounds, strict=True))
    header = ["Cached in a layer", "Hits", "Activations, KB", "Experts, MB", "Hand-overs", "Step"]
    print(markdown_table(header))
    for cached, engine, times in zip(options.cached, engines[1:], others, strict=True):
        assert engine.runner.program.host
        traffic: Traffic = engine.runner.program.host.traffic
        cells = (
            f"{traffic.hits / (traffic.hits + traffic.misses):.0%}",
            f"{traffic.activation_bytes / len(times) / 1e3:.0f}",
            f"{traffic.cached_bytes / len(times) / 1e6:.1f}",
            f"{traffic.hand_over_s / sum(times):.1%}",
            f"{median(times) / median(plain):.2f}×",
        )
        print(markdown_row([cached, *cells]))
    print(f"\nBytes are for a token. An unsplit step takes {1e3 * median(plain):.1f} ms.")


if __name__ == "__main__":
    main()
