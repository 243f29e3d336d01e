"""Run as a module, this is the child process that asks the driver what the planner will ask."""

from contextlib import suppress

import torch

from xrun.child import answer


def _count(_: None) -> int:
    count = torch.xpu.device_count()
    for index in range(count):
        torch.xpu.get_device_properties(index)
        with suppress(RuntimeError):
            torch.xpu.mem_get_info(index)
    return count


if __name__ == "__main__":
    answer(_count)
