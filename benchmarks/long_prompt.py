"""Prefill's rate for a long prompt, as a share of that for a short one."""

import argparse
from functools import partial
from statistics import median

import xrun
from benchmarks.loop import prefill_rate
from benchmarks.turns import ratio_with_range, take_turns

SHORT, LONG = 256, 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--turns", type=int, default=5)
    given = parser.parse_args()
    # With one slot, the short prompts cannot share a step.
    llm = xrun.load(given.model, quantization="int4", max_model_len=LONG + 1, max_num_seqs=1)
    prefill_rate(llm, 1, SHORT)
    sides = {
        "short": partial(prefill_rate, llm, 6, SHORT),
        "long": partial(prefill_rate, llm, 1, LONG),
    }
    short, long = take_turns(sides, given.turns).values()
    rates = f"{median(long):,.0f} tok/s for {LONG:,} tokens, {median(short):,.0f} for {SHORT}"
    print(f"{rates}: {ratio_with_range(long, short)}")


if __name__ == "__main__":
    main()
