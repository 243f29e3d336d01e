"""Measures one row of `make bench` on every engine, in turns."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.common import log
from benchmarks.limits import Limits
from benchmarks.results import Result, Side
from benchmarks.rows import EXPERTS_MODEL, SMALL_MODEL, WARM_UP_STEPS, Row
from benchmarks.turns import take_turns
from benchmarks.worker import Worker
from xrun.models.families import open_model

SETTLE_S = 0.3  # Thread pools spin for a while after their last job.

FILES = "benchmarks.gguf_files:GgufFiles"
XRUN = "benchmarks.xrun_runner:XrunRunner"
LLAMA_CPP = "benchmarks.llama_runner:LlamaRunner"
OPENVINO = "benchmarks.openvino_runner:OpenVinoRunner"


@dataclass(kw_only=True)
class Comparison:
    repeats: int
    threads: int
    cache: Path
    limits: Limits
    windows: dict[str, list[list[int]]]  # perplexity's token ids, by model; empty for none
    llama_cpp: bool = True
    baseline: Path | None = None  # another checkout of xrun
    _files: dict[tuple[str, str], Path] = field(default_factory=dict)
    _perplexities: dict[tuple[object, ...], float] = field(default_factory=dict)

    def prepare(self, rows: list[Row]) -> None:
        """Check the converter for each architecture, and write the missing GGUF files."""
        rows = [row for row in rows if row.needs_gguf(self.llama_cpp)]
        if not rows:
            return
        for model in dict.fromkeys([SMALL_MODEL, *(row.model for row in rows)]):
            log(f"{model}: preparing GGUF files in {self.cache}")
            with Worker(FILES, model, self.cache) as files:
                if model in (SMALL_MODEL, EXPERTS_MODEL):
                    files.call("verify")
                for gguf_type in {row.weights.gguf_type for row in rows if row.model == model}:
                    self._files[model, gguf_type] = files.call("path", gguf_type)

    def measure(self, row: Row) -> Result:
        log(f"{row.name}: loading and warming up ({row.describe()})")
        with ExitStack() as stack:
            workers = self._start_workers(row, stack)
            result = Result(row, {name: _warm_up(worker) for name, worker in workers.items()})
            readings = result.read_gb_per_s
            readings.append(self._read_bandwidth())

            def turn(name: str) -> None:
                rates = workers[name].call("turn", row.steps)
                readings.append(self._read_bandwidth())
                result.sides[name].record(rates, mean(readings[-2:]))

            def log_medians(_: object) -> None:
                medians = (f"{name} {side.tokens_per_s:.1f}" for name, side in result.sides.items())
                log(f"{row.name}: medians so far: {', '.join(medians)} tok/s")

            sides = {name: partial(turn, name) for name in workers}
            take_turns(sides, self.repeats, after_turn=log_medians)
            if row.phase == "prefill":
                peak = 1e9 * self.limits.g_products_per_s(row.weights.operands)
                result.peak_tokens_per_s = peak / products_per_token(row.model)
            for name, worker in workers.items():
                if self.windows and name != "openvino":
                    result.sides[name].perplexity = self._perplexity(name, worker, row)
        return result

    def _start_workers(self, row: Row, stack: ExitStack) -> dict[str, Worker]:
        def start(target: str, row: Row, *more: object, checkout: Path | None = None) -> Worker:
            worker = Worker(target, row, self.repeats, self.threads, *more, checkout=checkout)
            return stack.enter_context(worker)

        path = self._files.get((row.model, row.weights.gguf_type))
        xrun_row = row if row.weights.quantization else replace(row, model=str(path))
        workers = {"xrun": start(XRUN, xrun_row)}
        if self.llama_cpp:
            workers["llama_cpp"] = start(LLAMA_CPP, row, path)
        if row.openvino:
            workers["openvino"] = start(OPENVINO, row, path)
        if self.baseline:
            workers["baseline"] = start(XRUN, xrun_row, checkout=self.baseline)
        return workers

    def _read_bandwidth(self) -> float:
        time.sleep(SETTLE_S)
        return self.limits.read_gb_per_s()

    def _perplexity(self, name: str, worker: Worker, row: Row) -> float:
        key = name, row.model, row.weights.gguf_type if name == "llama_cpp" else row.weights
        if key not in self._perplexities:
            log(f"{row.name}: perplexity of {name}")
            self._perplexities[key] = worker.call("perplexity", self.windows[row.model])
        return self._perplexities[key]


def products_per_token(model: str) -> int:
    """The multiply-adds of a prompt token with the layers' weights. Attention is not counted."""
    config = open_model(model).config
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    attention = 2 * head * (heads + config["num_key_value_heads"])
    mlp = 3 * config["intermediate_size"] * config.get("num_experts_per_tok", 1)
    return config["num_hidden_layers"] * hidden * (attention + mlp)


def _warm_up(worker: Worker) -> Side:
    worker.call("turn", WARM_UP_STEPS)
    return Side(worker.call("describe"), worker.call("bytes_per_step"))
