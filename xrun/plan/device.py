"""Chooses the device, and finds how much memory it has."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from xrun.errors import ModelError, UsageError, XrunWarning
from xrun.kernels.runtime import find_runtime
from xrun.plan.cards import find_card
from xrun.plan.survey import Survey, survey

# A container's limit and use, under cgroups version 2 and version 1.
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
_INTEGRATED_NAME = re.compile(r"HD Graphics|Iris|Arc\S* (Graphics|1\d0[TV])")


@dataclass(frozen=True, kw_only=True)
class Device:
    id: str  # as torch names it
    name: str
    total: int
    free: int
    warnings: tuple[str, ...] = ()  # why it serves in place of a better one

    @property
    def is_cpu(self) -> bool:
        return self.id == "cpu"

    def budget(self, utilization: float) -> int:
        return min(int(self.total * utilization), self.free)


def choose_devices(wish: str, ranks: int | None) -> list[Device]:
    """One for each rank. `auto` takes discrete GPUs, then an integrated one, then the CPU."""
    match = re.fullmatch(r"auto|cpu|xpu(?::(\d{1,4}(?:,\d{1,4})*))?", wish.replace(" ", ""))
    if not match:
        raise UsageError(f"--device cannot be {wish!r}. Choose auto, cpu, xpu, xpu:N or xpu:N,M.")
    found = _survey()  # For the CPU too, since its runtime loads the GPUs' drivers.
    count = 0 if wish == "cpu" else found.count()
    if wish in ("cpu", "auto") and not count:
        cpu, ranks = _cpu(), ranks or 1
        cpu = replace(cpu, warnings=found.fallback_warnings() if wish == "auto" else ())
        return [replace(cpu, total=cpu.total // ranks, free=cpu.free // ranks)] * ranks
    if not count and found.problems:
        raise ModelError(f"--device {wish} needs a usable Intel GPU. {found.problems[0]}")
    if not count:
        raise ModelError(
            f"--device {wish} needs an Intel GPU, and torch {torch.__version__} sees none.\n"
            "Install torch's XPU build and the GPU's driver, or use --device cpu."
        )
    if match[1]:
        return list(map(_gpu, _named(match[1], ranks, count)))
    indices = _best(ranks or 1, count)
    reasons = found.problems if _is_integrated(indices[0]) else ()
    notices = tuple(f"Using the integrated GPU. {problem}" for problem in reasons)
    return [replace(_gpu(index), warnings=notices) for index in indices]


def list_devices() -> list[Device]:
    return [*map(_gpu, range(_survey().count())), _cpu()]


@contextmanager
def warning_if_refused(device: Device) -> Iterator[None]:
    """No plan will carry the device's warnings then, and they may be why the model is too large."""
    try:
        yield
    except ModelError:
        for warning in device.warnings:
            warnings.warn(warning, XrunWarning, stacklevel=1)
        raise


def imagine_devices(card_name: str, ranks: int | None) -> list[Device]:
    card = find_card(card_name)
    size = card.mebibytes << 20
    return [Device(id=f"xpu:{n}", name=card.name, total=size, free=size) for n in range(ranks or 1)]


def _survey() -> Survey:
    with suppress(ModelError):  # Counting GPUs may start the runtime, which lists devices once.
        find_runtime().expose_cpu_device()
    return survey()


def _named(numbers: str, ranks: int | None, count: int) -> list[int]:
    indices = list(map(int, numbers.split(",")))
    if max(indices) >= count:
        raise UsageError(f"There is no xpu:{max(indices)}. torch sees xpu:0 to xpu:{count - 1}.")
    if len(set(indices)) != len(indices) or ranks not in (None, len(indices)):
        raise UsageError(f"--device xpu:{numbers} must name each of {ranks or 'its'} devices once.")
    return indices


def _best(ranks: int, count: int) -> list[int]:
    cards = [index for index in range(count) if not _is_integrated(index)]
    if ranks > max(len(cards), 1):
        raise ModelError(
            f"-tp {ranks} needs {ranks} discrete GPUs, and torch sees {len(cards)}.\n"
            "Lower -tp, name the devices as in --device xpu:0,1, or use --device cpu."
        )
    return cards[:ranks] or [0]


def _is_integrated(index: int) -> bool:
    properties = torch.xpu.get_device_properties(index)
    if hasattr(properties, "is_integrated_gpu"):
        return bool(properties.is_integrated_gpu)
    if hasattr(properties, "device_id"):  # Older releases of torch say less.
        return any(gpu.is_integrated for gpu in survey().gpus if gpu.pci_id == properties.device_id)
    return bool(_INTEGRATED_NAME.search(properties.name))


def _gpu(index: int) -> Device:
    properties = torch.xpu.get_device_properties(index)
    free = properties.total_memory - torch.xpu.memory_reserved(index)
    with suppress(RuntimeError):  # Several integrated GPUs cannot answer.
        free = min(free, torch.xpu.mem_get_info(index)[0])
    return Device(id=f"xpu:{index}", name=properties.name, total=properties.total_memory, free=free)


def _cpu() -> Device:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for limit_file, use_file, key in _CGROUPS:
        limit = _search(f"/sys/fs/cgroup/{limit_file}", r"(\d+)")
        used = _search(f"/sys/fs/cgroup/{use_file}", rf"{key} (\d+)")
        if limit and used:
            total, free = min(total, int(limit)), min(free, int(limit) - int(used))
    name = _search("/proc/cpuinfo", r"model name\s*: (.*)") or "CPU"
    return Device(id="cpu", name=name, total=total, free=free)


def _search(file: str, pattern: str) -> str | None:
    try:
        match = re.search(f"^{pattern}", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None
