"""The rank and world size that torchrun gives a process. This module needs no torch."""

import os
from typing import NamedTuple

from xrun.errors import UsageError


class Place(NamedTuple):
    rank: int
    size: int


def torchrun_place() -> Place | None:
    """Return this process's rank and world size, or None unless torchrun started several ranks."""
    size = int(os.environ.get("WORLD_SIZE", "1")) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if size == 1:
        return None
    if int(os.environ.get("LOCAL_WORLD_SIZE", size)) != size:
        raise UsageError("xrun runs on one machine. Give torchrun --nnodes 1.")
    return Place(int(os.environ["RANK"]), size)
