"""A whole warm `xrun chat` of one token, beside `import torch` and the same call in llama.cpp."""

import argparse
from functools import partial
from statistics import median

from benchmarks.common import CACHE, markdown_table, positive
from benchmarks.gguf_files import GgufFiles
from benchmarks.rows import DEFAULT_MODEL, LARGE_MODEL
from benchmarks.turns import ratio_with_range, take_turns
from benchmarks.warm_shell import LLAMA_CPP, PROMPT, python
from xrun.api import LLM
from xrun.options import EngineOptions

CHAT = ("-m", "xrun", "chat", "--quiet", "--no-stdin", "--max-tokens", 1, PROMPT)


def seconds_of(*arguments: object) -> float:
    return python(*arguments)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL, LARGE_MODEL])
    parser.add_argument("--repeats", type=positive, default=5, help="turns (default: 5)")
    options, rows = parser.parse_args(), []
    for model in options.models:
        path = GgufFiles(model, CACHE).with_vocabulary("Q4_K_M")
        tokens = LLM(EngineOptions(model=str(path))).encode(PROMPT)
        sides = {
            "xrun": partial(seconds_of, *CHAT, "--model", path),
            "torch": partial(seconds_of, "-c", "import torch"),
            "llama.cpp": partial(seconds_of, "-c", LLAMA_CPP, path, 1, *tokens),
        }
        ours, *others = take_turns(sides, options.repeats, warm_ups=1).values()
        ratios = (ratio_with_range(ours, theirs) for theirs in others)
        rows.append([f"{model}, Q4_K_M", f"{median(ours):.1f} s", *ratios])
    print(
        markdown_table(["Model", "A whole call", "Over `import torch`", "Over llama.cpp's"], rows)
    )


if __name__ == "__main__":
    main()
