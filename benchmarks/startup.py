"""How long a warm `xrun chat` takes to its first token, beside its imports alone."""

import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks.turns import take_turns
from xrun.models.families import open_model
from xrun.options import DEFAULT_MODEL

IMPORTS = "import sys, torch; from transformers import AutoTokenizer"
CHECKPOINT = open_model(DEFAULT_MODEL)
COMMANDS = {
    "imports": ["-c", f"{IMPORTS}; print(flush=True)"],
    # Loading a tokenizer is mostly imports, which transformers defers until it knows the model.
    "tokenizer": [
        "-c",
        f"{IMPORTS}; AutoTokenizer.from_pretrained(sys.argv[1]); print(flush=True)",
        str(CHECKPOINT.folder),
    ],
    # Some virtual machines take seconds to hand out the memory that the weights are packed into.
    "memory": [
        "-c",
        f"{IMPORTS}; torch.ones(int(sys.argv[1]), dtype=torch.uint8); print(flush=True)",
        str(sum(tensor.nbytes for tensor in CHECKPOINT.tensors.values())),
    ],
    "xrun chat": ["-m", "xrun", "chat", "--quiet", "--no-stdin", "--max-tokens", "2", "Hello"],
}


def seconds_to_output(arguments: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1), "The command printed nothing."
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def main() -> None:
    sides = {name: partial(seconds_to_output, words) for name, words in COMMANDS.items()}
    *others, chat = map(statistics.median, take_turns(sides, 5, warm_ups=1).values())
    print(f"first token {chat:.2f} s")
    for name, seconds in zip(COMMANDS, others, strict=False):
        print(f"{name:<11} {seconds:.2f} s, so xrun adds {chat - seconds:.2f} s")


if __name__ == "__main__":
    main()
