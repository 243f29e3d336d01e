"""A draft model with adaptive depth beside no drafts, fixed depths and llama.cpp's drafting.

xrun's engines take turns step by step, so that a machine's slow spells fall on all alike.
Only decoding is timed. The prompts on code are model-written.
"""

import argparse
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import httpx2

import xrun
from benchmarks.compare import CACHE, hold_to_cpus, log, positive, processor_name
from benchmarks.rows import LARGE_MODEL
from benchmarks.servers import running
from xrun.bench.dataset import load_conversations
from xrun.engine.request import Request
from xrun.sampling import Sampling

DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NONE, ADAPTIVE, SLOTS, LONGEST_PROMPT = "none", "adaptive", 16, 100
CODE = (
    "Write a Python function that merges two sorted lists.",
    "Write a Python class for a stack, with push, pop and peek.",
    "Write a C function that reverses a linked list.",
    "Write a JavaScript function that counts how often each word occurs in a string.",
)
EDIT = '''Rename the variable `total` to `amount` in this code. Reply with the whole code only.

def invoice_total(items, tax_rate, discount=0.0):
    """Return what the customer owes, rounded to cents."""
    total = 0.0
    for item in items:
        if item.quantity < 0:
            raise ValueError(f"negative quantity for {item.name}")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    total += total * tax_rate
    return round(total, 2)
'''


class Load(NamedTuple):
    name: str
    waves: list[list[Request]]  # The requests of a wave are submitted together.


@dataclass
class Tally:
    seconds: float = 0.0
    tokens: int = 0
    steps: int = 0
    answers: dict[int, list[int]] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafting", description=__doc__)
    add = parser.add_argument
    add("--model", default=LARGE_MODEL)
    add("--draft", default=DRAFT_MODEL)
    add("--dataset-path", type=Path, help="ShareGPT conversations, as for xrun bench")
    add("--loads", nargs="+", help="code, sharegpt, edit, random or slots (default: all)")
    add("--depths", type=positive, nargs="*", default=[1, 3, 7], help="fixed ones, an engine each")
    add("--output-len", type=positive, default=64)
    add("--llama-server", metavar="PATH", help="built for this CPU")
    add("--llama-depths", type=positive, nargs="+", default=[3, 7])
    return parser.parse_args()


def loads(llm: xrun.LLM, options: argparse.Namespace) -> list[Load]:
    choose, stop_ids = random.Random(0), frozenset({llm.checkpoint.config["eos_token_id"]})

    def request(tokens: list[int], share: int = 1, temperature: float = 0) -> Request:
        return Request(
            prompt=tuple(tokens),
            max_tokens=options.output_len // share,
            sampling=Sampling(temperature=temperature, seed=0),
            stop_ids=frozenset() if temperature else stop_ids,
        )

    _, pairs = load_conversations(options.dataset_path, log, log)
    texts = [prompt for prompt, _ in pairs if len(prompt) < 1000]
    choose.shuffle(texts)
    chats = [x for x in map(llm.encode, texts[: 8 * SLOTS]) if len(x) <= LONGEST_PROMPT]
    noise = [choose.choices(range(100, llm.plan.vocab_size), k=32) for _ in range(2)]
    every = [
        Load("code", [[request(llm.encode(text))] for text in CODE]),
        Load("sharegpt", [[request(tokens)] for tokens in chats[:4]]),
        Load("edit", [[request(llm.encode(EDIT))]]),
        # Noise in and noise out. Decoded greedily, it would soon turn into a loop.
        Load("random", [[request(tokens, temperature=2)] for tokens in noise]),
        Load("slots", [[request(tokens, share=2) for tokens in chats[4 : 4 + SLOTS]]]),
    ]
    return [load for load in every if load.name in (options.loads or [load.name])]


def steps(llm: xrun.LLM, wave: list[Request], tally: Tally) -> Iterator[int]:
    """Takes a step at a time, and gives the tokens of the wave so far."""
    numbers = [llm.engine.add(request) for request in wave]
    answers = {x: tally.answers.setdefault(len(tally.answers), []) for x in numbers}
    while llm.engine.busy:
        started = time.perf_counter()
        updates = llm.engine.step()
        if not any(update.prefilled for update in updates):
            tally.seconds += time.perf_counter() - started
            tally.tokens += sum(len(update.tokens) for update in updates)
            tally.steps += len(updates)
        for update in updates:
            answers[update.request_id] += update.tokens
        yield sum(map(len, answers.values()))


def race(sides: dict[str, xrun.LLM], load: Load) -> dict[str, Tally]:
    tallies = {name: Tally() for name in sides}
    for wave in load.waves:
        progress = {steps(llm, wave, tallies[name]): 0 for name, llm in sides.items()}
        while progress:
            last = min(progress, key=progress.__getitem__)
            if (done := next(last, None)) is None:
                del progress[last]
            else:
                progress[last] = done
    return tallies


def race_llama(llm: xrun.LLM, load: Load, depth: int, options: argparse.Namespace) -> str:
    """Prompt by prompt. Its target is in F16, and its draft model in Q8_0, as xrun's is in INT8."""
    from benchmarks.gguf_files import GgufFiles

    target = GgufFiles(options.model, CACHE).with_vocabulary("F16")
    drafter = GgufFiles(options.draft, CACHE).with_vocabulary("Q8_0")
    command = (
        *(options.llama_server, "--model", target, "--model-draft", drafter, "--parallel", 1),
        *("--spec-type", "draft-simple", "--spec-draft-n-max", depth, "--ctx-size", 1024),
        *("--threads", hold_to_cpus(None), "--cache-ram", 0, "--device", "none"),
    )
    ours, theirs, accepted = Tally(), Tally(), 0
    with running(*command) as server:
        for (request,) in load.waves:
            body = {"prompt": request.prompt, "n_predict": request.max_tokens, "temperature": 0}
            answer = httpx2.post(
                f"{server.url}/completion", json=body, timeout=None, trust_env=False
            )
            timings = answer.raise_for_status().json()["timings"]
            theirs.tokens += timings["predicted_n"] - 1
            theirs.seconds += timings["predicted_ms"] / 1000
            accepted += timings["draft_n_accepted"]
            list(steps(llm, [request], ours))
    return (
        f"{load.name}: llama.cpp with {depth} drafts gives {theirs.rate:.2f} tok/s ({accepted} of "
        f"{theirs.tokens} tokens were drafts), and xrun {ours.rate:.2f}: "
        f"{ours.rate / theirs.rate:.2f}×"
    )


def row(load: Load, tallies: dict[str, Tally]) -> str:
    plain, ours = tallies[NONE], tallies[ADAPTIVE]
    ratios = [f"{each.rate / plain.rate:.2f}×" for name, each in tallies.items() if name != NONE]
    same = sum(map(list.__eq__, ours.answers.values(), plain.answers.values()))
    more = f"{ours.tokens / ours.steps:.2f}", f"{same} of {len(plain.answers)}"
    return f"| {' | '.join([load.name, f'{plain.rate:.2f}', *ratios, *more])} |"


def main() -> None:
    options = parse_arguments()
    configs = {NONE: None, ADAPTIVE: {"model": options.draft}}
    for depth in options.depths:
        configs[f"{depth} drafts"] = {"model": options.draft, "num_speculative_tokens": depth}
    shared = {"dtype": "bfloat16", "max_num_seqs": SLOTS, "max_model_len": 512}
    sides = {}
    for name, config in configs.items():
        log(f"loading: {name}")
        sides[name] = xrun.load(
            options.model, speculative_config=config, enable_prefix_caching=False, **shared
        )
        sides[name].engine.record_steps()
    print(f"{processor_name()}. {sides[ADAPTIVE].plan.describe()}\n")
    heads = ["Load", "Plain tok/s", *list(sides)[1:], "Tokens a step", "Same text"]
    print(f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", sep="\n")
    for load in (every := loads(sides[NONE], options)):
        print(row(load, race(sides, load)), flush=True)
    adaptive = sides[ADAPTIVE]
    sides.clear()  # llama.cpp needs their memory.
    for load in (x for x in every if options.llama_server and x.name in ("code", "sharegpt")):
        for depth in options.llama_depths:
            print(race_llama(adaptive, load, depth, options), flush=True)


if __name__ == "__main__":
    main()
