"""The requests of a benchmark, and when they arrive."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from xrun.errors import UsageError

DATASETS = ("sharegpt", "random")
RANDOM_INPUT_LEN = 1024
RANDOM_OUTPUT_LEN = 128
CPU_PROMPTS = 8  # about a minute on two cores with the default model
GPU_PROMPTS = 200


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """What the user asks of a benchmark. None leaves the choice to the data set or the device."""

    dataset: str = "sharegpt"
    dataset_path: Path | None = None
    num_prompts: int | None = None
    input_len: int | None = None
    output_len: int | None = None
    request_rate: float = math.inf
    seed: int = 0
    ignore_eos: bool = False
    profile: bool = False
    net_gain: bool = False

    def __post_init__(self) -> None:
        if self.dataset not in DATASETS:
            raise UsageError(
                f"There is no data set {self.dataset!r}. Use --dataset sharegpt or random; "
                "a file goes in --dataset-path."
            )
        for name in ("num_prompts", "input_len", "output_len"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UsageError(f"--{name.replace('_', '-')} must be 1 or more, not {value}.")
        if not self.request_rate > 0:
            raise UsageError("--request-rate must be above 0, or inf to send everything at once.")
        if self.dataset == "random" and self.dataset_path is not None:
            raise UsageError("--dataset random reads no file. Drop it, or drop --dataset-path.")
        if self.dataset == "sharegpt" and self.input_len is not None:
            raise UsageError(
                "ShareGPT prompts have their own lengths. Drop --input-len, or add "
                "--dataset random."
            )

    @property
    def stops_at_eos(self) -> bool:
        """Random prompts never do, as in vLLM: their output length is the point."""
        return not self.ignore_eos and self.dataset != "random"


@dataclass(frozen=True)
class BenchRequest:
    prompt: tuple[int, ...]
    output_len: int

    @property
    def total_len(self) -> int:
        return len(self.prompt) + self.output_len


def default_num_prompts(device: str) -> int:
    return CPU_PROMPTS if device == "cpu" else GPU_PROMPTS


def random_samples(
    ids: Sequence[int], count: int, input_len: int, output_len: int, seed: int
) -> list[BenchRequest]:
    generator = random.Random(seed)
    return [
        BenchRequest(tuple(generator.choices(ids, k=input_len)), output_len) for _ in range(count)
    ]


def warm_up_samples(
    ids: Sequence[int], slots: int, context: int, drafts: int = 0
) -> list[BenchRequest]:
    """Short requests that end in waves, each halving the batch, so every size is met once.

    Their tokens are their own, so no cache can hold a part of a measured prompt.
    """
    generator = random.Random("warm-up")
    samples = []
    for slot in range(slots):
        input_len = min(64 if slot == 0 else 4, context // 2)
        steps = 3 + slots.bit_length() - slot.bit_length()
        output_len = min(steps * (drafts + 1), context - input_len)
        samples.append(BenchRequest(tuple(generator.choices(ids, k=input_len)), output_len))
    return samples


def arrival_times(count: int, rate: float, seed: int) -> list[float]:
    """Seconds from the start, with exponential gaps. An infinite rate gives all zeros."""
    generator = random.Random(seed)
    return list(accumulate((generator.expovariate(rate) for _ in range(count - 1)), initial=0.0))
