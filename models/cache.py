"""What sequences leave behind in the layers. All of it is addressed by slot and position."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from xrun.kernels.memory import Arena
from xrun.kernels.operand import divide_up
from xrun.kernels.pages import Pages


@dataclass(frozen=True, kw_only=True)
class Geometry:
    slots: int
    context: int
    chunk: int  # the most rows of a prefill step
    page_size: int
    pages: int
    cache_kind: str

    @property
    def pages_per_slot(self) -> int:
        return divide_up(self.context, self.page_size)


class Stateful(Protocol):
    def reserve(self, cache: "Cache") -> None: ...


class Cache:
    def __init__(self, layers: Iterable[Stateful], geometry: Geometry, arena: Arena) -> None:
        self.geometry = geometry
        self.table = arena((geometry.slots, geometry.pages_per_slot), torch.int32)
        self.pages: dict[Stateful, Pages] = {}
        self._arena = arena
        for layer in layers:
            layer.reserve(self)

    @property
    def page_bytes(self) -> list[int]:
        """What a page takes in each layer."""
        return [pages.pool[0].nbytes for pages in self.pages.values()]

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
