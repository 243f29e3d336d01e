"""Finds the fastest correct shape for a device, and remembers it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from xrun.errors import XrunError, first_line
from xrun.io.cache import KERNELS, cache_folder, fingerprint, read, store
from xrun.kernels import builder, ops
from xrun.kernels.builder import CaseBuilder
from xrun.kernels.checking import check
from xrun.kernels.config import KernelConfig, config_for
from xrun.kernels.memory import Arena, Workspace
from xrun.kernels.op import Case, Op
from xrun.kernels.operand import Operand
from xrun.kernels.packed import Format, PackedWeight
from xrun.kernels.pages import Pages
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.timing import time_work
from xrun.kernels.spans import Segment

_INT4 = Format("int4", 128, "float16", zeros=True)
_WIDTH, _HEADS, _HEAD, _SHARING, _CONTEXT = 4096, 4, 128, 8, 8192
_WORTH_IT = 0.97  # A smaller gain may be noise.
# Each setting is tuned in turn, on the work that it governs.
_GPU_CHOICES = {
    "parts": (2, 4, 8, 16),
    "tiles": (1, 2),
    "rows": (4, 6, 8),
    "groups": (64, 256, 1024),
    "queries": (4, 8),
    "as_graph": (True, False),
}
_CPU_CHOICES = {
    "tiles": (1, 2),
    "rows": (4, 6, 8),
    "groups": (8, 16, 64),
    "queries": (4, 8),
}


@dataclass(frozen=True)
class Trial:
    setting: str
    value: int
    seconds: float | None
    fault: str | None


def tuned_config(device: torch.device, name: str, dpas: bool | None = None) -> KernelConfig:
    """It needs no queue, so that a plan can trace what will run."""
    usual = config_for(device, dpas)
    with suppress(TypeError, ValueError):
        return KernelConfig(**json.loads(read(_path(usual, name)) or b""))
    return usual


def tune(
    queue: Queue, usual: KernelConfig, report: Callable[[Trial], None], layers: int = 24
) -> KernelConfig:
    """Tries the candidates, and keeps the best. Each workload has `layers` sets of weights, so
    that it cannot sit in a cache."""
    loads, best = _workloads(queue.device, layers), usual
    for setting, values in _choices(usual).items():
        times = {}
        for value in values:
            trial = _try(queue, replace(best, **{setting: value}), setting, *loads[setting])
            report(trial)
            if trial.seconds is not None:
                times[value] = trial.seconds * (_WORTH_IT if value == getattr(best, setting) else 1)
        if times:
            best = replace(best, **{setting: min(times, key=times.__getitem__)})
    store(_path(usual, queue.name), json.dumps(asdict(best)).encode())
    return best


def candidate_count(usual: KernelConfig) -> int:
    return sum(map(len, _choices(usual).values()))


def _choices(usual: KernelConfig) -> dict[str, list[Any]]:
    table = _GPU_CHOICES if usual.dialect == "subgroup" else _CPU_CHOICES
    return {
        key: list(dict.fromkeys([getattr(usual, key), *values])) for key, values in table.items()
    }


def _try(queue: Queue, config: KernelConfig, setting: str, case: Case, load: list[Op]) -> Trial:
    backend = SyclBackend(queue, config, Workspace(queue.device))
    try:
        fault = check(case, backend)
        work = backend.trace(lambda run: list(map(run, load)))
        seconds = None if fault else time_work(backend, work, repeats=9)
    except XrunError as error:
        seconds, fault = None, first_line(error)
    return Trial(setting, getattr(config, setting), seconds, fault)


def _path(usual: KernelConfig, name: str) -> Path:
    # Linux and the driver may spell a CPU's name differently, and a machine has one kind.
    key = fingerprint(usual, name if usual.dialect == "subgroup" else None)
    return cache_folder() / KERNELS / f"config-{key}"


def _workloads(device: torch.device, layers: int) -> dict[str, tuple[Case, list[Op]]]:
    build, arena = CaseBuilder(device), Arena(device)

    def filled(config: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return arena(config, dtype).fill_(1)

    weights = [PackedWeight.empty(_INT4, 2 * _WIDTH, _WIDTH, filled) for _ in range(layers)]

    def matmuls(*counts: int) -> Iterator[Op]:
        for rows in counts:
            x, out = build.input_operand(rows, _WIDTH, True), build.output(rows, 2 * _WIDTH)
            yield from (ops.Matmul(weight=weight, x=x, out=Operand(out)) for weight in weights)

    table = torch.arange(_CONTEXT // 64, dtype=torch.int32, device=device)[None]
    sizes = {"pages": table.numel(), "page_size": 64, "heads": _HEADS, "head_size": _HEAD}
    attentions: list[Op] = [
        ops.PagedAttention(
            queries=build.normal(1, _HEADS * _SHARING, _HEAD),
            spans=build.spans([(_CONTEXT - 1, 1)]),
            segment=Segment(range(1), range(1), 1),
            pages=Pages.empty(table, "bfloat16", **sizes, allocate=filled),
            scale=1,
            out=build.output_operand(1, _HEADS * _SHARING * _HEAD, True),
        )
        for _ in range(layers)
    ]
    matmul = partial(ops.Matmul.case, format=_INT4, rounded=True, gated=False, rows=19)
    attention = partial(
        ops.PagedAttention.case,
        kind="bfloat16",
        size=_HEAD,
        sharing=_SHARING,
        ranges=builder.DECODING,
    )
    return {
        **dict.fromkeys(("parts", "tiles"), (matmul, list(matmuls(1, 4)))),
        "rows": (matmul, list(matmuls(1, 4, 16))),
        **dict.fromkeys(("groups", "queries"), (attention, attentions)),
        "as_graph": (ops.Norm.case, [ops.Norm.case(build)] * 400),
    }
