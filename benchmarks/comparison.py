"""Runs a row on both engines in turn, so that a change in the machine's load hits both."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.bandwidth import read_gb_per_s
from benchmarks.results import Result, Side
from benchmarks.rows import SMALL_MODEL, WARM_UP_STEPS, Row, Weights
from benchmarks.worker import Worker

SETTLE_S = 0.3  # thread pools spin for a while after their last job

FILES = "benchmarks.gguf_files:GgufFiles"
XRUN = "benchmarks.xrun_runner:XrunRunner"
LLAMA_CPP = "benchmarks.llama_runner:LlamaRunner"


@dataclass(kw_only=True)
class Comparison:
    repeats: int
    threads: int
    cache: Path
    reader: Path  # the program that measures read bandwidth
    windows: dict[str, list[list[int]]]  # perplexity's token ids, by model; empty for none
    log: Callable[[str], None]
    _files: dict[tuple[str, str], Path] = field(default_factory=dict)
    _perplexities: dict[tuple[str, Weights | str], float] = field(default_factory=dict)

    def prepare(self, rows: list[Row]) -> None:
        """Checks the converter on the small model, and writes the GGUF files that are missing."""
        for model in dict.fromkeys([SMALL_MODEL, *(row.model for row in rows)]):
            self.log(f"{model}: preparing GGUF files in {self.cache}")
            with Worker(FILES, model, self.cache) as files:
                if model == SMALL_MODEL:
                    files.call("verify")
                for gguf_type in {row.weights.gguf_type for row in rows if row.model == model}:
                    self._files[model, gguf_type] = files.call("path", gguf_type)

    def measure(self, row: Row) -> Result:
        self.log(f"{row.name}: loading and reading the prompts ({row.describe()})")
        path = self._files[row.model, row.weights.gguf_type]
        with (
            Worker(XRUN, row, self.repeats, self.threads) as xrun,
            Worker(LLAMA_CPP, row, self.repeats, self.threads, path) as llama,
        ):
            result = Result(row, _warm_up(xrun), _warm_up(llama))
            order = [(xrun, result.xrun), (llama, result.llama_cpp)]
            for turn in range(1, self.repeats + 1):
                for worker, side in order:
                    time.sleep(SETTLE_S)
                    side.record(worker.call("turn", row.steps))
                order.reverse()
                time.sleep(SETTLE_S)
                result.read_gb_per_s.append(read_gb_per_s(self.reader, self.threads))
                self.log(
                    f"{row.name}: medians after turn {turn}: xrun {result.xrun.tokens_per_s:.1f}, "
                    f"llama.cpp {result.llama_cpp.tokens_per_s:.1f} tok/s"
                )
            if self.windows:
                self.log(f"{row.name}: perplexity")
                result.xrun.perplexity = self._score(xrun, row.model, row.weights)
                result.llama_cpp.perplexity = self._score(llama, row.model, row.weights.gguf_type)
        return result

    def _score(self, worker: Worker, model: str, weights: Weights | str) -> float:
        if (model, weights) not in self._perplexities:
            self._perplexities[model, weights] = worker.call("perplexity", self.windows[model])
        return self._perplexities[model, weights]


def _warm_up(worker: Worker) -> Side:
    worker.call("turn", WARM_UP_STEPS)
    return Side(worker.call("describe"), worker.call("bytes_per_step"))
