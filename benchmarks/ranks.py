"""Decoding on two CPU ranks of one core each, beside one rank on both cores."""

import argparse
import os
from contextlib import ExitStack
from functools import partial
from statistics import median

import psutil

from benchmarks.common import hold_to_cpus, markdown_table, positive
from benchmarks.rows import LARGE_MODEL
from benchmarks.turns import ratio_with_range, take_turns
from benchmarks.worker import Worker
from xrun.api import LLM
from xrun.options import EngineOptions

PROMPT, TOKENS = "Tell me a long story.", 64
ALONE = "one rank"


class Decoding:
    def __init__(self, model: str, quantization: str, path: str) -> None:
        ranks, cores = 1 if path == ALONE else 2, sorted(os.sched_getaffinity(0))
        if ranks > 1:
            os.environ |= {"XRUN_COLLECTIVES": path, "SYCL_CPU_NUM_CUS": "1"}
        options = {"quantization": quantization, "tensor_parallel_size": ranks}
        self._llm = LLM(EngineOptions(model=model, device="cpu", max_num_seqs=1, **options))
        self._llm.load_weights()
        if ranks > 1:
            own = psutil.Process()
            for core, process in zip(cores, [own, *own.children()], strict=False):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, [core])

    def tokens_per_s(self) -> float:
        answer = self._llm.generate(PROMPT, max_tokens=TOKENS, temperature=0, ignore_eos=True)
        return answer.timings.decode_tokens_per_s


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    parser.add_argument("--model", default=LARGE_MODEL)
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--repeats", type=positive, default=5, help="turns (default: 5)")
    options = parser.parse_args()
    hold_to_cpus(2)
    with ExitStack() as stack:
        sides = {}
        for path in (ALONE, "kernel", "host"):
            worker = Worker("benchmarks.ranks:Decoding", options.model, options.quantization, path)
            sides[path] = partial(stack.enter_context(worker).call, "tokens_per_s")
        rates = take_turns(sides, options.repeats, warm_ups=1)
    rows = (
        [x, f"{median(own):.1f}", ratio_with_range(own, rates[ALONE])] for x, own in rates.items()
    )
    print(markdown_table(["Path", "tok/s", "Over one rank"], rows))


if __name__ == "__main__":
    main()
