"""Chooses the device, and finds how much memory it has."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from xrun.errors import ModelError, UsageError
from xrun.kernels.runtime import find_runtime
from xrun.plan.cards import find_card

# A container's limit and use, under cgroups version 2 and version 1.
_CGROUPS = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


@dataclass(frozen=True, kw_only=True)
class Device:
    id: str  # as torch names it
    name: str
    total: int
    free: int

    @property
    def is_cpu(self) -> bool:
        return self.id == "cpu"

    def budget(self, utilization: float) -> int:
        return min(int(self.total * utilization), self.free)


def choose_device(wish: str) -> Device:
    """`auto` takes a discrete GPU, then an integrated one, then the CPU."""
    match = re.fullmatch(r"auto|cpu|xpu(?::(\d{1,4}))?", wish)
    if not match:
        raise UsageError(f"--device cannot be {wish!r}. Choose auto, cpu, xpu or xpu:N.")
    with suppress(ModelError):  # Counting GPUs may start the runtime, which lists devices once.
        find_runtime().expose_cpu_device()
    count = 0 if wish == "cpu" else torch.xpu.device_count()
    if wish in ("cpu", "auto") and not count:
        return _cpu()
    if not count:
        raise ModelError(
            f"--device {wish} needs an Intel GPU, and torch {torch.__version__} sees none.\n"
            "Install torch's XPU build and the GPU's driver, or use --device cpu."
        )
    if match[1] is None:
        return _gpu(min(range(count), key=_is_integrated))
    if int(match[1]) >= count:
        raise UsageError(f"There is no {wish}. torch sees xpu:0 to xpu:{count - 1}.")
    return _gpu(int(match[1]))


def imagine_device(card_name: str) -> Device:
    card = find_card(card_name)
    return Device(id="xpu:0", name=card.name, total=card.mebibytes << 20, free=card.mebibytes << 20)


def _is_integrated(index: int) -> bool:
    return bool(getattr(torch.xpu.get_device_properties(index), "is_integrated_gpu", False))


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
