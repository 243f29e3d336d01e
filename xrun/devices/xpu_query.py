"""Lists GPUs through torch.xpu. Run as a module, it is the child process that probes the driver."""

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
    """A GPU as torch sees it. An older torch may not give `uuid`, `pci_id` or `is_integrated`."""

    name: str
    uuid: str
    pci_id: int | None
    is_integrated: bool | None
    total: int
    free: int
    has_dpas: bool = False


def list_xpus() -> list[Xpu]:
    """List GPUs. This initializes torch.xpu, as its count ignores ONEAPI_DEVICE_SELECTOR before."""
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
    """Whether the GPU's matrix units are 16 lanes wide, judged by its smallest sub-group size.

    Older GPUs, whose units are narrower, also offer sub-groups of eight.
    """
    if device == "cpu":
        return False
    properties = xpu.properties(int(device.partition(":")[2] or 0))
    return bool(min(getattr(properties, "sub_group_sizes", None) or [0]) >= 16)


def _place_driver_cache() -> None:
    """Put the driver's cache of GPU machine code, which xrun cannot save, in xrun's cache."""
    if _DRIVER_CACHE in os.environ:
        return
    with suppress(OSError, UsageError):
        # On failure, the driver keeps using its default cache folder.
        folder = (cache_folder() / KERNELS / DRIVER).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ[_DRIVER_CACHE] = str(folder)


def _describe(index: int) -> Xpu:
    properties = xpu.properties(index)
    free = properties.total_memory - xpu.reserved_memory(index)
    with suppress(RuntimeError):  # Some integrated GPUs cannot report their free memory.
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
