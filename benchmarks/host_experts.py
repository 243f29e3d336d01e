"""Experts in host memory, on ShareGPT prompts: cache hits, the bytes that cross, and the cost.

A second queue on the CPU stands for the card, so hits and bytes are a card's, and times are not.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.compare import positive
from benchmarks.rows import EXPERTS_MODEL
from xrun.api import LLM
from xrun.checkpoint import open_checkpoint
from xrun.engine.engine import Engine
from xrun.engine.request import Request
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
    """Each engine's seconds for each step after the prompt's. They take turns."""
    request = Request(prompt=tuple(prompt), max_tokens=tokens + 1, sampling=Sampling(temperature=0))
    times = [list[float]() for _ in engines]
    for engine in engines:
        host = engine.runner.program.host
        before = host and replace(host.traffic)
        engine.add(request)
        engine.step()
        if host and before:  # Only decoding counts.
            host.traffic = before
    for _ in range(tokens):
        for engine, own in zip(engines, times, strict=True):
            began = perf_counter()
            engine.step()
            own.append(perf_counter() - began)
    return times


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
    engines = [Engine(plan, open_checkpoint(options.model)) for plan in plans]
    prompts = read_prompts(options.sharegpt, llm, options.prompts)
    rounds = [decode(engines, prompt, options.tokens) for prompt in prompts]
    plain, *others = ([x for each in own for x in each] for own in zip(*rounds, strict=True))
    print("| Cached in a layer | Hits | Activations, KB | Experts, MB | Hand-overs | Step |")
    print("|--:|--:|--:|--:|--:|--:|")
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
        print(f"| {cached} | {' | '.join(cells)} |")
    print(f"\nBytes are for a token. An unsplit step takes {1e3 * median(plain):.1f} ms.")


if __name__ == "__main__":
    main()
