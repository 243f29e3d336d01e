"""One rank's host memory for the pages and snapshots that its device gives up."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from xrun.kernels.runtime.copies import pinned
from xrun.kernels.runtime.memory import Arena
from xrun.models.cache import Cache
from xrun.plan.plan import Offloading

_LARGEST_SLAB = 1 << 30


class HostPool:
    def __init__(self, cache: Cache, sizes: Offloading) -> None:
        device = cache.tables[0].device
        self.pages = [  # the second for the window layers
            _HostPages(cache.pools(windowed), count, sizes.pages_a_copy, device)
            for windowed, count in ((False, sizes.pages), (True, sizes.window_pages))
        ]
        self._shapes = [ring.saved.shape[1:] for ring in cache.recurrent_states]
        state = sum(shape.numel() for shape in self._shapes)
        self._snapshots = _Rows(sizes.snapshots, state, torch.float32, device)

    def snapshot(self, place: int) -> list[Tensor]:
        """Its part for each ring."""
        parts = self._snapshots[place].split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


class _HostPages:
    """A page is one run of bytes here, with all its layers, so it crosses the bus in one copy."""

    def __init__(self, pools: list[Tensor], count: int, a_copy: int, device: torch.device) -> None:
        self._pools = [pool.flatten(1).view(torch.int32) for pool in pools]
        widths = [pool.shape[1] for pool in self._pools]
        self._staging = Arena(device)((a_copy, sum(widths)), torch.int32)
        self._layers = self._staging.split_with_sizes(widths, 1)
        self._pages = _Rows(count, sum(widths), torch.int32, device)

    def spill(self, pages: Sequence[int], places: Sequence[int], beat: Callable[[], None]) -> None:
        for index, rows in self._groups(pages, places):
            for pool, layer in zip(self._pools, self._layers, strict=True):
                layer[: len(rows)] = pool.index_select(0, index)
            for row, staged in zip(rows, self._staging, strict=False):
                row.copy_(staged)
            beat()

    def restore(
        self, pages: Sequence[int], places: Sequence[int], beat: Callable[[], None]
    ) -> None:
        for index, rows in self._groups(pages, places):
            for row, staged in zip(rows, self._staging, strict=False):
                staged.copy_(row)
            for pool, layer in zip(self._pools, self._layers, strict=True):
                pool.index_copy_(0, index, layer[: len(rows)])
            beat()

    def _groups(
        self, pages: Sequence[int], places: Sequence[int]
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        size = len(self._staging)
        for first in range(0, len(pages), size):
            index = torch.tensor(pages[first : first + size], device=self._staging.device)
            yield index, [self._pages[place] for place in places[first : first + size]]


class _Rows:
    """They lie in slabs, since torch rounds each pinned allocation up to a power of two."""

    def __init__(self, count: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self._slabs: list[Tensor] = []
        size = max(width * dtype.itemsize, 1)
        while count:
            room = min(1 << (count * size).bit_length() - 1, _LARGEST_SLAB)
            rows = max(room // size, 1)
            self._slabs.append(pinned((rows, width), dtype, device))
            count -= rows

    def __getitem__(self, index: int) -> Tensor:
        for slab in self._slabs:
            if index < len(slab):
                return slab[index]
            index -= len(slab)
        raise IndexError(index)
