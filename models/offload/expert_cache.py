"""GPU memory for offloaded experts.

During prefill, two staging buffers each hold one whole layer. During decoding, those buffers and
any spare memory hold an LRU cache of each layer's experts.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xrun.kernels.runtime.memory import Arena, Carver
from xrun.models.layers.basic import MLP

# A row of `Routing.runs`: an expert, its first (token, expert) pair, and its number of pairs.
ExpertRun = Sequence[int]

# A full expert cache admits an expert only if it misses twice within this many steps.
_RECENT_STEPS = 8


def places_for(experts: MLP, held: int, count: int, allocate: Callable[..., Tensor]) -> MLP:
    """Allocate room for `count` experts, shaped like those of `experts`, which stacks `held`."""
    return experts.map(lambda x: allocate((len(x) // held * count, *x.shape[1:]), x.dtype))


def carved_bytes(experts: MLP, held: int, count: int) -> int:
    return sum(Carver.padded(x.nbytes // held * count) for x in experts.tensors)


def layout(layers: Sequence[tuple[MLP, int]], count: int) -> tuple[list[int], list[int | None]]:
    """The prefill staging buffers' sizes, and which one holds each layer's `count` cached experts.

    `layers` has each layer's experts and their number. A cache that fits in no buffer gets None.
    """
    sizes = [max(carved_bytes(x, held, held) for x, held in layers)] * min(len(layers), 2)
    left, homes = sizes.copy(), list[int | None]()
    for experts, held in layers:
        size = carved_bytes(experts, held, count)
        home = next((at for at, room in enumerate(left) if size <= room), None)
        homes.append(home)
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
    """Allocate GPU memory: for each layer, its experts in a staging buffer, and its cache."""
    sizes, homes = layout(layers, count)
    buffers = [arena((size,), torch.uint8) for size in sizes]
    carvers = [Carver(each) for each in buffers]
    allocated = []
    for number, ((experts, held), home) in enumerate(zip(layers, homes, strict=True)):
        staged = places_for(experts, held, held, Carver(buffers[number % 2]))
        cached = places_for(experts, held, count, arena if home is None else carvers[home])
        allocated.append((staged, ExpertCache(cached, count, is_borrowed=home is not None)))
    return allocated


class ExpertCache:
    def __init__(self, experts: MLP, count: int, is_borrowed: bool) -> None:
        self.experts, self.count = experts, count
        self.is_borrowed = (
            is_borrowed  # whether the cache lies in a staging buffer, which prefill overwrites
        )
        self.slots = OrderedDict[int, int]()  # each cached expert's slot, least recently used first
        self._last_miss: dict[int, int] = {}  # for each expert, the step of its last cache miss
        self._steps = 0

    def split(self, runs: Sequence[ExpertRun]) -> tuple[list[ExpertRun], list[ExpertRun]]:
        """Divide the chosen experts into cache hits and misses. Hits get their cache slot as id."""
        hits: list[ExpertRun] = []
        misses: list[ExpertRun] = []
        for expert, first, pairs in runs:
            if pairs and expert in self.slots:
                self.slots.move_to_end(expert)
                hits.append((self.slots[expert], first, pairs))
            elif pairs:
                misses.append((expert, first, pairs))
        return hits, misses

    def admit(self, misses: Sequence[ExpertRun]) -> tuple[int, int] | None:
        """Choose one missed expert to cache, and its slot. PCIe allows one per layer per step."""
        self._steps += 1
        ranked = [
            (self._steps - self._last_miss.get(expert, -_RECENT_STEPS), -pairs, expert)
            for expert, _, pairs in misses
        ]
        self._last_miss |= {run[0]: self._steps for run in misses}
        if not (ranked and self.count):
            return None
        age, _, expert = min(ranked)
        if len(self.slots) < self.count:
            self.slots[expert] = len(self.slots)
        elif age <= _RECENT_STEPS:
            _, self.slots[expert] = self.slots.popitem(last=False)
        else:
            return None
        return expert, self.slots[expert]
