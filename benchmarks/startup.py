"""How long a warm `xrun chat` takes to its first token, beside its imports alone."""

import statistics
import subprocess
import sys
import time

COMMANDS = {
    "imports": ["-c", "import torch; from transformers import AutoTokenizer; print(flush=True)"],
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
    turns = [list(map(seconds_to_output, COMMANDS.values())) for _ in range(6)][1:]
    imports, chat = map(statistics.median, zip(*turns, strict=True))
    print(f"imports {imports:.2f} s, first token {chat:.2f} s: {chat - imports:+.2f} s")


if __name__ == "__main__":
    main()
