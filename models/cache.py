"""What sequences leave behind in the layers. All of it is addressed by slot and position."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.layouts.pages import IndexPages, Pages
from xrun.kernels.runtime.memory import Arena


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    slots: int
    context: int
    chunk: int  # the most rows of a prefill step
    drafts: int  # the most that a sequence checks in a step
    page_size: int
    pages: int
    snapshots: int  # copies of one sequence's recurrent state
    cache_kind: str
    window: int = 0  # of the layers that have pages apart, if any do
    window_pages: int = 0

    @property
    def pages_per_slot(self) -> int:
        return divide_up(self.context, self.page_size)

    def window_span(self, rows: int) -> int:
        """The most pages that this many rows of one sequence hold in a window layer."""
        behind, own = (divide_up(count - 1, self.page_size) for count in (self.window, rows))
        return min(behind + 1 + own, self.pages_per_slot)


@dataclass(frozen=True)
class RecurrentState:
    """Recurrent state. Rows' inputs have a place for each draft too, so rolling back moves none."""

    places: Tensor  # [slots, ring, ...]
    saved: Tensor  # [snapshots, reach or 1, ...]
    reach: int  # how many earlier rows' inputs a row reads; 0 for a state, which has one place

    def pairs(self, slot: int, length: int, snapshot: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """What a sequence of this length needs, in its slot and in a snapshot."""
        for index, saved in enumerate(snapshot):
            yield self.places[slot, (length - self.reach + index) % self.places.shape[1]], saved


class Stateful(Protocol):
    def reserve(self, cache: "Cache") -> None: ...


class Cache:
    def __init__(
        self,
        layers: Iterable[Stateful],
        cache_config: CacheConfig,
        arena: Arena,
        unsaved: Sequence[Stateful] = (),
    ) -> None:
        """The `unsaved` layers are a drafter's. Snapshots leave out their state. They keep all
        their pages even if they have a window, since they may lag behind."""
        self.cache_config = cache_config
        shape = cache_config.slots, cache_config.pages_per_slot  # The second is the window layers'.
        self.tables = [arena(shape, torch.int32) for _ in range(1 + bool(cache_config.window))]
        self._pools: tuple[list[Tensor], list[Tensor]] = [], []
        self.pages: dict[Stateful, Pages] = {}
        self.indexes: dict[Stateful, IndexPages] = {}
        self.recurrent: dict[Stateful, list[RecurrentState]] = {}
        self._arena, self._unsaved = arena, unsaved
        for layer in (*layers, *unsaved):
            layer.reserve(self)

    def pools(self, windowed: bool) -> list[Tensor]:
        """Of each layer that uses that table."""
        return self._pools[windowed]

    @property
    def recurrent_states(self) -> list[RecurrentState]:
        """That snapshots hold."""
        return [
            x
            for layer, rings in self.recurrent.items()
            if layer not in self._unsaved
            for x in rings
        ]

    @property
    def unsaved_states(self) -> list[RecurrentState]:
        return [ring for layer in self._unsaved for ring in self.recurrent.get(layer, ())]

    def add_pages(self, layer: Stateful, heads: int, head_size: int, window: int | None) -> None:
        cache_config = self.cache_config
        windowed = window == cache_config.window and layer not in self._unsaved
        self.pages[layer] = Pages.empty(
            self.tables[windowed],
            cache_config.cache_kind,
            pages=cache_config.window_pages if windowed else cache_config.pages,
            page_size=cache_config.page_size,
            heads=heads,
            head_size=head_size,
            allocate=self._arena,
        )
        self._pools[windowed].append(self.pages[layer].pool)

    def add_index(self, layer: Stateful, size: int, ratio: int) -> None:
        """Its keys are few, so they have no 8-bit form."""
        cache_config = self.cache_config
        kind = (
            "bfloat16" if FLOATS[cache_config.cache_kind].itemsize == 1 else cache_config.cache_kind
        )
        shape = (cache_config.pages, cache_config.page_size // ratio, size)
        self.indexes[layer] = IndexPages.empty(self.tables[0], kind, shape, ratio, self._arena)
        self._pools[0].append(self.indexes[layer].keys)

    def add_ring(self, layer: Stateful, shape: tuple[int, ...], reach: int = 0) -> None:
        cache_config, held = self.cache_config, max(reach, 1)
        size = reach + cache_config.drafts if reach else 1
        places = self._arena((cache_config.slots, size, *shape), torch.float32)
        snapshots = 0 if layer in self._unsaved else cache_config.snapshots
        saved = self._arena((snapshots, held, *shape), torch.float32)
        self.recurrent.setdefault(layer, []).append(RecurrentState(places, saved, reach))

    def copy_page(self, source: int, target: int, windowed: bool) -> None:
        for pool in self._pools[windowed]:
            pool[target] = pool[source]

    def save(self, slot: int, length: int, snapshot: Sequence[Tensor]) -> None:
        """A snapshot has a part for each ring, on the device or on the host."""
        for ring, part in zip(self.recurrent_states, snapshot, strict=True):
            for live, saved in ring.pairs(slot, length, part):
                saved.copy_(live)

    def restore(self, slot: int, length: int, snapshot: Sequence[Tensor]) -> None:
        for ring, part in zip(self.recurrent_states, snapshot, strict=True):
            for live, saved in ring.pairs(slot, length, part):
                live.copy_(saved)
