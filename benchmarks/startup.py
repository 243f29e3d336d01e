"""How long a whole warm `xrun chat` of one token takes, beside `import torch` alone."""

import argparse
import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks.turns import take_turns
from xrun.options import DEFAULT_MODEL

CHAT = ["-m", "xrun", "chat", "--quiet", "--no-stdin", "--max-tokens", "1", "Hello"]


def seconds_of(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL])
    commands = {"import torch": ["-c", "import torch"]}
    commands |= {model: [*CHAT, "--model", model] for model in parser.parse_args().models}
    sides = {name: partial(seconds_of, words) for name, words in commands.items()}
    times = take_turns(sides, 5, warm_ups=1)
    for name, seconds in times.items():
        ratios = [a / b for a, b in zip(seconds, times["import torch"], strict=True)]
        spread = f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
        print(f"{statistics.median(seconds):6.2f} s  {spread}  {name}")


if __name__ == "__main__":
    main()
