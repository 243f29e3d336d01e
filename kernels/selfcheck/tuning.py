"""Finds the fastest correct KernelConfig for a device, remembers it, and measures its kernels."""

import json
import statistics
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from xrun.errors import XrunError, XrunWarning, first_line
from xrun.io.cache import KERNELS, cache_folder, fingerprint, read, store
from xrun.kernels.config import KernelConfig, config_for
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import OneVariant, SyclBackend
from xrun.kernels.selfcheck.comparison import check
from xrun.kernels.selfcheck.timing import time_work
from xrun.kernels.selfcheck.workloads import Workload, Workloads

_WORTH_IT = 0.97  # A smaller gain may be noise.
# Each setting is tuned in turn. Graphs and DPAS come first: if one fails, the rest go without it.
_GPU_CHOICES = {
    "as_graph": (True, False),
    "dpas_rows": (0, 1, 2, 3, 5, 9),
    "parts": (2, 4, 8, 16),
    "tiles": (1, 2),
    "rows": (4, 6, 8),
    "groups": (64, 256, 1024),
    "torch_rows": (64, 128, 256, 512, 1024, 2048, 4096),
}
_CPU_CHOICES = {
    "tiles": (1, 2),
    "rows": (4, 6, 8),
    "groups": (8, 16, 64),
    "queries": (4, 8),
}
# The work that a setting governs, and its counts of rows. One lies between any two thresholds.
_GOVERNED: dict[str, tuple[Callable[[Workloads, int], Workload], tuple[int, ...]]] = {
    "as_graph": (Workloads.norm, (1,)),
    "dpas_rows": (Workloads.matmul, (1, 2, 4, 8, 16)),
    "parts": (Workloads.matmul, (1, 4)),
    "tiles": (Workloads.matmul, (1, 4)),
    "rows": (Workloads.matmul, (1, 4, 16)),
    "groups": (Workloads.attention, (1,)),
    "queries": (Workloads.attention, (1,)),
    "torch_rows": (partial(Workloads.matmul, prompt=True), (64, 128, 256, 512, 1024, 2048)),
}


@dataclass(frozen=True)
class Trial:
    setting: str
    value: int
    seconds: float | None  # the geometric mean over its workloads, so that each counts alike
    fault: str | None


@dataclass(frozen=True)
class Speed:
    variant: str | None = None
    seconds: float | None = None  # for one op
    gb_per_s: float | None = None
    fault: str | None = None


def tuned_config(device: torch.device, name: str, dpas: bool = False) -> KernelConfig:
    """It needs no queue, so that a plan can trace what will run."""
    usual = config_for(device, dpas)
    with suppress(TypeError, ValueError):
        stored = json.loads(read(_path(usual, name)) or b"")
        if set(stored) == set(vars(usual)):  # An older one would take defaults that nobody timed.
            return KernelConfig(**stored)
    return usual


def tune(
    queue: Queue, usual: KernelConfig, workloads: Workloads, report: Callable[[Trial], None]
) -> KernelConfig:
    """Tries the candidates, and keeps the best."""
    best = usual
    for setting, values in _choices(usual).items():
        (make, counts), times = _GOVERNED[setting], {}
        made = cache(partial(make, workloads))
        for value in values:
            config = replace(best, **{setting: value})
            try:
                trial = Trial(setting, value, _try(queue, config, [*map(made, counts)]), None)
            except (XrunError, XrunWarning, RuntimeError) as error:
                trial = Trial(setting, value, None, first_line(error))
            report(trial)
            if trial.seconds is not None:
                times[value] = trial.seconds * (_WORTH_IT if config == best else 1)
        if times:
            best = replace(best, **{setting: min(times, key=times.__getitem__)})
    store(_path(usual, queue.name), json.dumps(asdict(best)).encode())
    return best


def candidate_count(usual: KernelConfig) -> int:
    return sum(map(len, _choices(usual).values()))


def measure(backend: SyclBackend, make: Callable[[], Workload]) -> Speed:
    """With the variant that a run would take, after the same check."""
    try:
        load = make()
        backend.prepare([lambda run: run(load.ops[0])])
        seconds = _time(backend, load)
    except (XrunError, RuntimeError) as error:
        return Speed(fault=first_line(error))
    choice = backend.choose(load.ops[0])
    variant = choice.variant.name + " (cautious)" * (choice.config.name != backend.config.name)
    return Speed(variant, seconds / len(load.ops), load.bytes / seconds / 1e9)


def _choices(usual: KernelConfig) -> dict[str, list[Any]]:
    """What is off for a class of device stays off: it may lack the hardware."""
    table = _GPU_CHOICES if usual.dialect == "subgroup" else _CPU_CHOICES
    return {
        key: list(dict.fromkeys([getattr(usual, key), *values]))
        for key, values in table.items()
        if getattr(usual, key)
    }


def _try(queue: Queue, config: KernelConfig, loads: Sequence[Workload]) -> float:
    """Its time. A candidate that is wrong raises, where a run would fall back."""
    backend = SyclBackend(queue, config, Workspace(queue.device))
    with warnings.catch_warnings(action="error", category=XrunWarning):
        backend.prepare([])  # This checks graphs.
    for choice in {x.name: x for x in (backend.choose(load.ops[0]) for load in loads)}.values():
        apart = OneVariant(queue, choice, Workspace(queue.device))
        if difference := next(filter(None, (check(x, apart) for x in choice.cases())), None):
            raise XrunError(f"{choice.name} is wrong: {difference}")
    return statistics.geometric_mean(_time(backend, load) for load in loads)


def _time(backend: SyclBackend, load: Workload) -> float:
    return time_work(backend, backend.trace(lambda run: list(map(run, load.ops))), repeats=9)


def _path(usual: KernelConfig, name: str) -> Path:
    # Linux and the driver may spell a CPU's name differently, and a machine has one kind.
    key = fingerprint(usual, name if usual.dialect == "subgroup" else None)
    return cache_folder() / KERNELS / f"config-{key}"
