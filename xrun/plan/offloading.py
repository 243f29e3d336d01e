"""Divides `--kv-offloading-size` into pages and snapshots, and holds it to the host's memory."""

from dataclasses import replace

from xrun.devices.device import Device, host_memory
from xrun.errors import ModelError
from xrun.options import EngineOptions
from xrun.plan.plan import Offloading, Plan
from xrun.sizes import format_size

_STAGING = 64 << 20  # bytes on the device, in which pages are gathered for a copy
_MOST_SNAPSHOTS = 256


def divide(plan: Plan, gibibytes: float | None, page: int, window_page: int, snapshot: int) -> Plan:
    """The last three are bytes on the largest rank."""
    if not gibibytes:
        return plan
    ranks = plan.tensor_parallel_size
    room = int(gibibytes * 2**30) // ranks
    if not plan.cached_prefixes:
        return _noting(plan, "has no effect without prefix caching.")
    if not 0 < (both := page + window_page) <= room:
        return _noting(plan, f"has no effect: one page takes {format_size(both * ranks)}.")
    window_pages = max(room // (1 + bool(page)) // window_page, 1) if window_page else 0
    room -= window_pages * window_page
    snapshots = 0
    if snapshot:  # They get a third, and one in any case if that leaves a page.
        snapshots = min(max(room // 3 // snapshot, 1), (room - page) // snapshot, _MOST_SNAPSHOTS)
        if not snapshots:
            size = format_size(snapshot * ranks)
            plan = _noting(plan, f"holds only pages: a snapshot of the state takes {size}.")
    # Where all layers have a window, the others' pages are only the tokens of the prefixes.
    pages = (room - snapshots * snapshot) // page if page else 8 * window_pages
    offloading = Offloading(
        pages=pages,
        window_pages=window_pages,
        snapshots=snapshots,
        bytes=(pages * page + window_pages * window_page + snapshots * snapshot) * ranks,
        pages_a_copy=max(min(_STAGING // both, pages, plan.cache_config.pages_per_slot), 1),
    )
    return replace(plan, offloading=offloading)


def device_budget(options: EngineOptions, device: Device, ranks: int) -> int:
    """Refuses a size that the host lacks. A device whose memory is the host's gets the rest."""
    budget = device.budget(options.gpu_memory_utilization)
    if not options.kv_offloading_size or options.enable_prefix_caching is False:
        return budget
    size, free = int(options.kv_offloading_size * 2**30), host_memory()
    if size > free:
        raise ModelError(
            f"--kv-offloading-size takes {format_size(size)}, and the host has "
            f"{format_size(free)} free.\nLower it."
        )
    return min(budget, (free - size) // ranks) if device.is_cpu or device.is_integrated else budget


def _noting(plan: Plan, words: str) -> Plan:
    return replace(plan, notes=(*plan.notes, f"--kv-offloading-size {words}"))
