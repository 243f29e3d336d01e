"""What sequences leave behind in the layers. All of it is addressed by slot and position."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from xrun.kernels.memory import Arena
from xrun.kernels.operand import divide_up
from xrun.kernels.pages import Pages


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

    @property
    def pages_per_slot(self) -> int:
        return divide_up(self.context, self.page_size)


@dataclass(frozen=True)
class Ring:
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
        geometry: CacheConfig,
        arena: Arena,
        unsaved: Sequence[Stateful] = (),
    ) -> None:
        """Snapshots leave out the state of the `unsaved` layers, which are a drafter's."""
        self.geometry = geometry
        self.table = arena((geometry.slots, geometry.pages_per_slot), torch.int32)
        self.pages: dict[Stateful, Pages] = {}
        self.rings: dict[Stateful, list[Ring]] = {}
        self._arena, self._unsaved = arena, unsaved
        for layer in (*layers, *unsaved):
            layer.reserve(self)

    @property
    def page_bytes(self) -> list[int]:
        """What a page takes in each layer."""
        return [pages.pool[0].nbytes for pages in self.pages.values()]

    @property
    def all_rings(self) -> list[Ring]:
        """That snapshots hold."""
        return [
            x for layer, rings in self.rings.items() if layer not in self._unsaved for x in rings
        ]

    @property
    def unsaved_rings(self) -> list[Ring]:
        return [ring for layer in self._unsaved for ring in self.rings.get(layer, ())]

    def add_pages(self, layer: Stateful, heads: int, head_size: int) -> None:
        self.pages[layer] = Pages.empty(
            self.table,
            self.geometry.cache_kind,
            pages=self.geometry.pages,
            page_size=self.geometry.page_size,
            heads=heads,
            head_size=head_size,
            allocate=self._arena,
        )

    def add_ring(self, layer: Stateful, shape: tuple[int, ...], reach: int = 0) -> None:
        geometry, held = self.geometry, max(reach, 1)
        size = reach + geometry.drafts if reach else 1
        places = self._arena((geometry.slots, size, *shape), torch.float32)
        snapshots = 0 if layer in self._unsaved else geometry.snapshots
        saved = self._arena((snapshots, held, *shape), torch.float32)
        self.rings.setdefault(layer, []).append(Ring(places, saved, reach))

    def copy_page(self, source: int, target: int) -> None:
        for pages in self.pages.values():
            pages.pool[target] = pages.pool[source]

    def save(self, slot: int, length: int, snapshot: Sequence[Tensor]) -> None:
        """A snapshot has a part for each ring, on the device or on the host."""
        for ring, part in zip(self.all_rings, snapshot, strict=True):
            for live, saved in ring.pairs(slot, length, part):
                saved.copy_(live)

    def restore(self, slot: int, length: int, snapshot: Sequence[Tensor]) -> None:
        for ring, part in zip(self.all_rings, snapshot, strict=True):
            for live, saved in ring.pairs(slot, length, part):
                live.copy_(saved)
