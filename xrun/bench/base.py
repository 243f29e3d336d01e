"""What a benchmark is, wherever the model runs: its requests, and the head of its result."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any

from xrun.bench import workload
from xrun.bench.dataset import load_conversations
from xrun.bench.run import Records
from xrun.bench.saving import FORMAT_VERSION
from xrun.bench.workload import BenchOptions, BenchRequest
from xrun.progress import Progress


class BaseBenchmark(ABC):
    run: Records

    def __init__(self, settings: BenchOptions, progress: Progress) -> None:
        self._settings, self._progress = settings, progress
        self._dataset, self._samples = settings.dataset, list[BenchRequest]()

    @abstractmethod
    def measure(self) -> None: ...

    @abstractmethod
    def result(self, status: str, detailed: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @cached_property
    @abstractmethod
    def _plain_ids(self) -> list[int]: ...

    @property
    def _longest(self) -> BenchRequest:
        return max(self._samples, key=lambda sample: sample.total_len)

    def _needs(self) -> str:
        longest = self._longest
        return (
            f"The longest request needs {longest.total_len:,} tokens of context "
            f"({len(longest.prompt):,} in, {longest.output_len:,} out)"
        )

    def _choose_samples(
        self, default_count: int, note: Callable[[str], None], warn: Callable[[str], None]
    ) -> None:
        settings = self._settings
        count, seed = settings.num_prompts or default_count, settings.seed
        if settings.dataset == "random":
            input_len = settings.input_len or workload.RANDOM_INPUT_LEN
            output_len = settings.output_len or workload.RANDOM_OUTPUT_LEN
            ids = self._plain_ids
            self._samples = workload.random_samples(ids, count, input_len, output_len, seed)
            return
        self._dataset, pairs = load_conversations(
            settings.dataset_path, note, warn, settings.encoding
        )
        samples = workload.sample_pairs(pairs, self._encode, count, settings.output_len, seed)
        if len(samples) < count:
            note(f"Usable conversations: {len(samples)}. They are repeated to make {count}.")
        self._samples = workload.repeat_to(samples, count, seed)

    def _arrivals(self) -> list[float]:
        settings = self._settings
        return workload.arrival_times(len(self._samples), settings.request_rate, settings.seed)

    def _heading(self, status: str, model: str, slots: int) -> dict[str, Any]:
        settings = self._settings
        return {
            "format_version": FORMAT_VERSION,
            "status": status,
            "date": f"{datetime.now():%Y%m%d-%H%M%S}",
            "model_id": model,
            "dataset": self._dataset,
            "num_prompts": len(self._samples),
            "request_rate": "inf" if math.isinf(settings.request_rate) else settings.request_rate,
            "max_concurrency": slots,
            "seed": settings.seed,
            "ignore_eos": not settings.stops_at_eos,
        }


def plain_ids(tokenizer: Any, vocab_size: int) -> list[int]:
    """Ids that both the model and transformers' tokenizer know, apart from control tokens."""
    known = range(min(vocab_size, len(tokenizer)))
    return sorted(set(known) - set(tokenizer.added_tokens_decoder))
