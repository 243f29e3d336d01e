"""Runs a row on the engines in turn, so that a change in the machine's load hits them all."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean

from benchmarks.bandwidth import read_gb_per_s
from benchmarks.results import Result, Side
from benchmarks.rows import EXPERTS_MODEL, SMALL_MODEL, WARM_UP_STEPS, Row, Weights
from benchmarks.worker import Worker

SETTLE_S = 0.3  # thread pools spin for a while after their last job

FILES = "benchmarks.gguf_files:GgufFiles"
XRUN = "benchmarks.xrun_runner:XrunRunner"
LLAMA_CPP = "benchmarks.llama_runner:LlamaRunner"
OPENVINO = "benchmarks.openvino_runner:OpenVinoRunner"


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
        """Checks the converter for each architecture, and writes the missing GGUF files."""
        for model in dict.fromkeys([SMALL_MODEL, *(row.model for row in rows)]):
            self.log(f"{model}: preparing GGUF files in {self.cache}")
            with Worker(FILES, model, self.cache) as files:
                if model in (SMALL_MODEL, EXPERTS_MODEL):
                    files.call("verify")
                for gguf_type in {row.weights.gguf_type for row in rows if row.model == model}:
                    self._files[model, gguf_type] = files.call("path", gguf_type)

    def measure(self, row: Row) -> Result:
        self.log(f"{row.name}: loading and reading the prompts ({row.describe()})")
        path = self._files[row.model, row.weights.gguf_type]
        work = (row, self.repeats, self.threads)
        with ExitStack() as stack:
            own = row if row.weights.quantization else replace(row, model=str(path))
            xrun = stack.enter_context(Worker(XRUN, own, *work[1:]))
            llama = stack.enter_context(Worker(LLAMA_CPP, *work, path))
            result = Result(row, _warm_up(xrun), _warm_up(llama))
            engines = {"xrun": (xrun, result.xrun), "llama.cpp": (llama, result.llama_cpp)}
            if row.openvino:
                openvino = stack.enter_context(Worker(OPENVINO, *work, path))
                result.openvino = _warm_up(openvino)
                engines["OpenVINO"] = (openvino, result.openvino)
            self._take_turns(result, engines)
            if self.windows:
                self.log(f"{row.name}: perplexity")
                result.xrun.perplexity = self._score(xrun, row.model, row.weights)
                result.llama_cpp.perplexity = self._score(llama, row.model, row.weights.gguf_type)
        return result

    def _take_turns(self, result: Result, engines: dict[str, tuple[Worker, Side]]) -> None:
        order, readings = list(engines.values()), result.read_gb_per_s
        readings.append(self._read_bandwidth())
        for turn in range(1, self.repeats + 1):
            for worker, side in order:
                rates = worker.call("turn", result.row.steps)
                readings.append(self._read_bandwidth())
                side.record(rates, mean(readings[-2:]))
            order.append(order.pop(0))
            medians = [f"{name} {side.tokens_per_s:.1f}" for name, (_, side) in engines.items()]
            self.log(f"{result.row.name}: medians after turn {turn}: {', '.join(medians)} tok/s")

    def _read_bandwidth(self) -> float:
        time.sleep(SETTLE_S)
        return read_gb_per_s(self.reader, self.threads)

    def _score(self, worker: Worker, model: str, weights: Weights | str) -> float:
        if (model, weights) not in self._perplexities:
            self._perplexities[model, weights] = worker.call("perplexity", self.windows[model])
        return self._perplexities[model, weights]


def _warm_up(worker: Worker) -> Side:
    worker.call("turn", WARM_UP_STEPS)
    return Side(worker.call("describe"), worker.call("bytes_per_step"))
