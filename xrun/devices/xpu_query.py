"""What the planner asks torch.xpu. Run as a module, this is the child process that asks first."""

import os
from contextlib import suppress
from typing import NamedTuple

import torch

from xrun.host import claim_process, keeping_signal_handlers
from xrun.io.child import answer


class Xpu(NamedTuple):
    """An older torch gives no UUID, no PCI id, or no word on integration."""

    name: str
    uuid: str
    pci_id: int | None
    is_integrated: bool | None
    total: int
    free: int
    has_dpas: bool = False


def list_xpus() -> list[Xpu]:
    """Starts torch.xpu, since until then its count ignores ONEAPI_DEVICE_SELECTOR."""
    with keeping_signal_handlers():
        if not torch.xpu.device_count():
            return []
        claim_process()
        try:
            torch.xpu.init()
        except RuntimeError as error:
            if "No XPU devices" in str(error):
                return []
            raise
        return list(map(_describe, range(torch.xpu.device_count())))


def has_dpas(device: str) -> bool:
    """Matrix units of sixteen lanes. The GPUs that have sub-groups of eight are the older ones."""
    if device == "cpu":
        return False
    properties = torch.xpu.get_device_properties(int(device.partition(":")[2] or 0))
    return bool(min(getattr(properties, "sub_group_sizes", None) or [0]) >= 16)


def _describe(index: int) -> Xpu:
    properties = torch.xpu.get_device_properties(index)
    free = properties.total_memory - torch.xpu.memory_reserved(index)
    with suppress(RuntimeError):  # Several integrated GPUs cannot answer.
        free = min(free, torch.xpu.mem_get_info(index)[0])
    return Xpu(
        name=properties.name,
        uuid=str(getattr(properties, "uuid", "")),
        pci_id=getattr(properties, "device_id", None),
        is_integrated=getattr(properties, "is_integrated_gpu", None),
        total=properties.total_memory,
        free=free,
        has_dpas=has_dpas(f"xpu:{index}"),
    )


def _list_under(variables: dict[str, str]) -> list[Xpu]:
    os.environ.update(variables)
    return list_xpus()


if __name__ == "__main__":
    answer(_list_under)
