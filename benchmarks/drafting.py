"""A draft model with adaptive depth beside no drafts, fixed depths and llama.cpp's drafting.

xrun's engines take turns token by token. They have no `Loop`, which would run a step ahead into the
next engine's turn. Only decoding is timed. The prompts on code are model-written.
"""

import argparse
import random
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import (
    CACHE,
    hold_to_cpus,
    log,
    markdown_row,
    markdown_table,
    positive,
    processor_name,
)
from benchmarks.rows import LARGE_MODEL, SMALL_MODEL
from benchmarks.servers import running
from benchmarks.turns import take_turns
from xrun.api import LLM
from xrun.bench.dataset import load_conversations
from xrun.client import Client
from xrun.engine.engine import Engine
from xrun.engine.request import Request
from xrun.options import EngineOptions
from xrun.sampling import Sampling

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
    answers: list[list[int]] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drafting", description=__doc__)
    add = parser.add_argument
    add("--model", default=LARGE_MODEL)
    add("--draft", default=SMALL_MODEL)
    add("--dataset-path", type=Path, help="ShareGPT conversations, as for xrun bench")
    add("--loads", nargs="+", help="code, sharegpt, edit, random or slots (default: all)")
    add("--depths", type=positive, nargs="*", default=[1, 3, 7], help="fixed ones, an engine each")
    add("--output-len", type=positive, default=64)
    add("--llama-server", metavar="PATH", help="built for this CPU")
    add("--llama-depths", type=positive, nargs="+", default=[3, 7])
    return parser.parse_args()


def loads(llm: LLM, options: argparse.Namespace) -> list[Load]:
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
        # A high temperature keeps the output random. Greedy decoding would soon repeat itself.
        Load("random", [[request(tokens, temperature=2)] for tokens in noise]),
        Load("slots", [[request(tokens, share=2) for tokens in chats[4 : 4 + SLOTS]]]),
    ]
    return [load for load in every if load.name in (options.loads or [load.name])]


class Decoding:
    """A wave of requests on one engine."""

    def __init__(self, engine: Engine, wave: list[Request], tally: Tally) -> None:
        self._engine, self._tally, self._tokens_due = engine, tally, 0
        self._answers = {engine.add(request): list[int]() for request in wave}
        tally.answers += self._answers.values()

    def turn(self) -> None:
        """Step until one more token is out. An engine that drafts is often there already."""
        self._tokens_due += 1
        while self._engine.busy and sum(map(len, self._answers.values())) < self._tokens_due:
            started = time.perf_counter()
            updates = self._engine.step()
            if not any(update.prefilled for update in updates):
                self._tally.seconds += time.perf_counter() - started
                self._tally.tokens += sum(len(update.tokens) for update in updates)
                self._tally.steps += len(updates)
            for update in updates:
                self._answers[update.request_id] += update.tokens


def race(engines: dict[str, Engine], wave: list[Request], tallies: dict[str, Tally]) -> None:
    sides = {name: Decoding(engine, wave, tallies[name]).turn for name, engine in engines.items()}
    take_turns(sides, sum(request.max_tokens for request in wave))


def race_llama(engine: Engine, load: Load, depth: int, options: argparse.Namespace) -> str:
    """Alternate by prompt. llama.cpp has the target in F16, and the draft model in Q8_0."""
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
            timings = Client(server.url).ask("/completion", body)["timings"]
            theirs.tokens += timings["predicted_n"] - 1
            theirs.seconds += timings["predicted_ms"] / 1000
            accepted += timings["draft_n_accepted"]
            race({ADAPTIVE: engine}, [request], {ADAPTIVE: ours})
    return (
        f"{load.name}: llama.cpp with {depth} drafts gives {theirs.rate:.2f} tok/s ({accepted} of "
        f"{theirs.tokens} tokens were drafts), and xrun {ours.rate:.2f}: "
        f"{ours.rate / theirs.rate:.2f}×"
    )


def row(load: Load, tallies: dict[str, Tally]) -> str:
    plain, ours = tallies[NONE], tallies[ADAPTIVE]
    ratios = [f"{each.rate / plain.rate:.2f}×" for name, each in tallies.items() if name != NONE]
    same = sum(map(list.__eq__, ours.answers, plain.answers))
    more = f"{ours.tokens / ours.steps:.2f}", f"{same} of {len(plain.answers)}"
    return markdown_row([load.name, f"{plain.rate:.2f}", *ratios, *more])


def main() -> None:
    options = parse_arguments()
    configs = {NONE: None, ADAPTIVE: {"model": options.draft}}
    for depth in options.depths:
        configs[f"{depth} drafts"] = {"model": options.draft, "num_speculative_tokens": depth}
    shared = {"dtype": "bfloat16", "max_num_seqs": SLOTS, "max_model_len": 512}
    shared |= {"model": options.model, "enable_prefix_caching": False}
    engines = {}
    for name, config in configs.items():
        log(f"loading: {name}")
        llm = LLM(EngineOptions(speculative_config=config, **shared))
        engines[name] = Engine(llm.plan, llm.checkpoint)
        engines[name].record_steps()
    print(f"{processor_name()}. {engines[ADAPTIVE].plan.describe()}\n")
    print(markdown_table(["Load", "Plain tok/s", *list(engines)[1:], "Tokens a step", "Same text"]))
    chosen = loads(llm, options)
    for load in chosen:
        tallies = {name: Tally() for name in engines}
        for wave in load.waves:
            race(engines, wave, tallies)
        print(row(load, tallies), flush=True)
    adaptive = engines[ADAPTIVE]
    engines.clear()  # llama.cpp needs the memory of the other engines.
    for load in (x for x in chosen if options.llama_server and x.name in ("code", "sharegpt")):
        for depth in options.llama_depths:
            print(race_llama(adaptive, load, depth, options), flush=True)


if __name__ == "__main__":
    main()
