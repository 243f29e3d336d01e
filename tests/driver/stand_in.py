"""Takes the place of kernels/xpu.py, with SYCL where that has torch.xpu.

torch's XPU build cannot be installed from PyPI, and the stub runs no kernel. So tensors stay on
the CPU, which does the arithmetic, while the card gets memory for each, and every launch.
Importing this does not import torch, which spares the child that queries the driver seconds.
"""

import os
from pathlib import Path
from types import SimpleNamespace

from tests.driver.cards import all_cards

_state = SimpleNamespace(is_initialized=False)


def _listed():
    """Beside a card, torch lists no integrated GPU."""
    return [card for card in all_cards() if not card.description.is_integrated] or all_cards()


def is_built():
    return True


def device_count():
    """Until torch has started, Sysman counts, and it knows of no selector."""
    if _state.is_initialized:
        return len(_listed())
    return len(list(Path(os.environ["XRUN_SYSROOT"]).glob("dev/dri/renderD*")))


def init():
    if not _listed():
        raise RuntimeError("No XPU devices are available.")
    _state.is_initialized = True


def is_initialized():
    return _state.is_initialized


def properties(index):
    card = _listed()[index]
    return SimpleNamespace(
        name=card.name,
        uuid=bytes(card.description.uuid).hex(),
        device_id=card.description.pci_id,
        is_integrated_gpu=bool(card.description.is_integrated),
        total_memory=card.description.total_memory,
        sub_group_sizes=[card.description.narrowest_sub_group, 32],
    )


def free_memory(index):
    card = _listed()[index]
    if card.description.is_integrated:
        raise RuntimeError("The device doesn't support querying the available free memory")
    return card.free_bytes()


def reserved_memory(index):
    return 0


def empty_cache():
    """A card's memory is freed with its tensors."""


def select(device):
    import torch

    if device.index >= len(_listed()):
        raise RuntimeError(f"The device index is out of range: {device}")
    return torch.device("cpu")


def borrow_queue(runtime, launcher, device):
    from tests.driver.mirror import MirroredQueue, MirroredSharing
    from tests.driver.timed import count_as_a_gpu
    from xrun.kernels.runtime import sharing

    sharing.sharing_for = MirroredSharing
    count_as_a_gpu(MirroredQueue)
    return MirroredQueue(runtime, launcher, _listed()[device.index])
