"""The card's memory for experts that live on the host.

Two buffers each take a whole layer while a prompt is read. In decoding they, and whatever else is
spare, hold each layer's most recent experts.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xrun.kernels.runtime.memory import Arena, Carver
from xrun.models.layers.basic import MLP

_RECENT_STEPS = 8  # A full cache takes an expert only at its second miss within this many.


def places_for(experts: MLP, held: int, count: int, allocate: Callable[..., Tensor]) -> MLP:
    """Empty places for `count` experts like these, of which there are `held`."""
    return experts.map(lambda x: allocate((len(x) // held * count, *x.shape[1:]), x.dtype))


def carved_bytes(experts: MLP, held: int, count: int) -> int:
    return sum(Carver.padded(x.nbytes // held * count) for x in experts.tensors)


def layout(layers: Sequence[tuple[MLP, int]], count: int) -> tuple[list[int], list[int | None]]:
    """The buffers' sizes, and the one in which each layer's cache of this many lies, if any."""
    sizes = [max(carved_bytes(x, held, held) for x, held in layers)] * min(len(layers), 2)
    left, homes = sizes.copy(), list[int | None]()
    for experts, held in layers:
        size = carved_bytes(experts, held, count)
        homes.append(home := next((at for at, room in enumerate(left) if size <= room), None))
        if home is not None:
            left[home] -= size
    return sizes, homes


def card_bytes(layers: Sequence[tuple[MLP, int]], count: int) -> int:
    sizes, homes = layout(layers, count)
    apart = (each for each, home in zip(layers, homes, strict=True) if home is None)
    return sum(sizes) + sum(experts.nbytes // held * count for experts, held in apart)


def allocate_card(
    layers: Sequence[tuple[MLP, int]], count: int, arena: Arena
) -> list[tuple[MLP, "ExpertCache"]]:
    """For each layer, where all of it goes for a prompt, and its cache."""
    sizes, homes = layout(layers, count)
    buffers = [arena((size,), torch.uint8) for size in sizes]
    carvers = [Carver(each) for each in buffers]
    return [
        (
            places_for(experts, held, held, Carver(buffers[number % 2])),
            ExpertCache(
                places_for(experts, held, count, arena if home is None else carvers[home]),
                count,
                is_borrowed=home is not None,
            ),
        )
        for number, ((experts, held), home) in enumerate(zip(layers, homes, strict=True))
    ]


class ExpertCache:
    def __init__(self, experts: MLP, count: int, is_borrowed: bool) -> None:
        self.experts, self.count = experts, count
        self.is_borrowed = is_borrowed  # whether a prompt overwrites it
        self.slots = OrderedDict[int, int]()  # by expert. The one used longest ago comes first.
        self._missed: dict[int, int] = {}
        self._steps = 0

    def split(self, runs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Runs as Routing has them: the hits, with slots for their experts, and the misses."""
        hits, misses = [], []
        for run in runs:
            if run[2] and run[0] in self.slots:
                self.slots.move_to_end(run[0])
                hits.append((self.slots[run[0]], run[1], run[2]))
            elif run[2]:
                misses.append(run)
        return hits, misses

    def admit(self, misses: Sequence[Any]) -> tuple[int, int] | None:
        """An expert to copy up, and its slot. One in a step is what the bus has time for."""
        now = self._steps = self._steps + 1
        horizon = math.inf if len(self.slots) < self.count else _RECENT_STEPS
        ages = [(now - self._missed.get(run[0], -_RECENT_STEPS), -run[2], run[0]) for run in misses]
        self._missed |= {run[0]: now for run in misses}
        if not (ages and self.count) or (best := min(ages))[0] > horizon:
            return None
        is_full = len(self.slots) == self.count
        slot = self.slots[best[2]] = (
            self.slots.popitem(last=False)[1] if is_full else len(self.slots)
        )
        return best[2], slot
