"""Run as a module, this is the child process that asks the driver what the planner will ask."""

from contextlib import suppress

import torch

from xrun.child import answer


def _count(_: None) -> tuple[int, int]:
    """All GPUs, and the discrete ones. An older torch cannot tell them apart."""
    count, cards = torch.xpu.device_count(), 0
    for index in range(count):
        cards += not getattr(torch.xpu.get_device_properties(index), "is_integrated_gpu", False)
        with suppress(RuntimeError):
            torch.xpu.mem_get_info(index)
    return count, cards


if __name__ == "__main__":
    answer(_count)
