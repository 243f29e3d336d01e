"""What the planner asks torch.xpu. Run as a module, this is the child process that asks first."""

import os
from contextlib import suppress
from typing import NamedTuple

from xrun.errors import UsageError
from xrun.host import claim_process, keeping_signal_handlers
from xrun.io.cache import DRIVER, KERNELS, cache_folder
from xrun.io.child import answer
from xrun.kernels import xpu

_DRIVER_CACHE = "NEO_CACHE_DIR"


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
    if xpu.is_built():
        _place_driver_cache()
    with keeping_signal_handlers():
        if not xpu.device_count():
            return []
        claim_process()
        try:
            xpu.init()
        except RuntimeError as error:
            if "No XPU devices" in str(error):
                return []
            raise
        return list(map(_describe, range(xpu.device_count())))


def has_dpas(device: str) -> bool:
    """Matrix units of sixteen lanes. The GPUs that have sub-groups of eight are the older ones."""
    if device == "cpu":
        return False
    properties = xpu.properties(int(device.partition(":")[2] or 0))
    return bool(min(getattr(properties, "sub_group_sizes", None) or [0]) >= 16)


def _place_driver_cache() -> None:
    """Only the driver can cache a GPU's machine code. It then lasts as long as xrun's cache."""
    if _DRIVER_CACHE in os.environ:
        return
    with suppress(OSError, UsageError):  # The driver then keeps to its own folder.
        folder = (cache_folder() / KERNELS / DRIVER).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ[_DRIVER_CACHE] = str(folder)


def _describe(index: int) -> Xpu:
    properties = xpu.properties(index)
    free = properties.total_memory - xpu.reserved_memory(index)
    with suppress(RuntimeError):  # Several integrated GPUs cannot answer.
        free = min(free, xpu.free_memory(index))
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
