"""One layer's paged KV cache. Mirrors Tile and Pages in sycl/layouts.hpp."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.layouts.operand import round_up
from xrun.kernels.layouts.packed import FLOATS, Allocate
from xrun.kernels.runtime.kernel import LANES, Constant


@dataclass(frozen=True)
class Pages:
    """A layer's KV cache. Its pages hold tiles: one head's K, V and FP8 scales for 16 tokens."""

    pool: Tensor  # uint8 [pages, heads, tiles, tile bytes]
    table: Tensor  # int32 [slots, pages]: each sequence slot's block table, shared by all layers
    kind: str  # the KV cache's dtype, as a key of FLOATS
    head_size: int

    @classmethod
    def empty(
        cls,
        table: Tensor,
        kind: str,
        *,
        pages: int,
        page_size: int,
        heads: int,
        head_size: int,
        allocate: Allocate,
    ) -> "Pages":
        size = FLOATS[kind].itemsize
        tile_bytes = 2 * LANES * (round_up(head_size, LANES) * size + (4 if size == 1 else 0))
        pool = allocate((pages, heads, page_size // LANES, tile_bytes), torch.uint8)
        return cls(pool, table, kind, head_size)

    @property
    def heads(self) -> int:
        return self.pool.shape[1]

    @property
    def padded_size(self) -> int:
        return round_up(self.head_size, LANES)

    @property
    def constants(self) -> dict[str, Constant]:
        return {"Cache": self.kind, "kHead": self.head_size}

    @property
    def arguments(self) -> dict[str, Tensor | int]:
        return {
            "pool": self.pool,
            "page_table": self.table,
            "table_stride": self.table.stride(0),
            "kv_heads": self.heads,
            "page_tiles": self.pool.shape[2],
        }

    def write(self, slot: int, start: int, keys: Tensor, values: Tensor) -> None:
        """Cache float32 [tokens, heads, head size] keys and values from position `start` on."""
        index = self._index(slot, torch.arange(start, start + len(keys), device=self.pool.device))
        dtype = FLOATS[self.kind]
        for (stored, scales), plain in zip(self._views(), (keys, values), strict=True):
            plain = F.pad(plain, (0, self.padded_size - self.head_size))
            if scales is not None:
                largest = torch.finfo(dtype).max
                size = plain.abs().amax(-1, keepdim=True).clamp(min=1e-20)
                scales[index] = size / largest
                plain = (plain * (largest / size)).clamp(-largest, largest)
            stored[index] = plain.to(dtype).view(torch.uint8).unflatten(-1, stored.shape[-3:])

    def read(self, slot: int, positions: Tensor) -> list[Tensor]:
        """A sequence's cached keys and values, each float32 [tokens, heads, head size]."""
        index = self._index(slot, positions)
        found = []
        for stored, scales in self._views():
            plain = stored[index].contiguous().flatten(-3).view(FLOATS[self.kind]).float()
            if scales is not None:
                plain = plain * scales[index]
            found.append(plain[..., : self.head_size])
        return found

    def _index(self, slot: int, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tiles, page_tiles = positions // LANES, self.pool.shape[2]
        return self.table[slot, tiles // page_tiles].long(), tiles % page_tiles, positions % LANES

    def _views(self) -> list[tuple[Tensor, Tensor | None]]:
        """Views of the cached keys, then of the values, each paired with its FP8 scales or None.

        The views are bytes: [page, tile, token, head, run of 16 channels, channel, byte].
        """
        size, padded = FLOATS[self.kind].itemsize, self.padded_size
        half = LANES * padded * size
        both = self.pool[..., : 2 * half].unflatten(-1, (2, -1, LANES, LANES, size))
        keys = both[:, :, :, 0].movedim(5, 3).movedim(1, 3)
        values = both[:, :, :, 1].movedim(4, 3).movedim(1, 3)
        if size > 1:
            return [(keys, None), (values, None)]
        scales = self.pool[..., 2 * half :].view(torch.float32).unflatten(-1, (2, LANES, 1))
        return list(zip((keys, values), scales.movedim(1, 4).unbind(2), strict=True))


@dataclass(frozen=True)
class IndexPages:
    """Sparse attention's paged index: one key per `ratio` tokens. Mirrors sycl/index_keys.hpp."""

    keys: Tensor  # [pages, groups of `ratio` tokens in a page, key size]
    table: Tensor
    kind: str
    ratio: int

    @classmethod
    def empty(
        cls, table: Tensor, kind: str, shape: tuple[int, int, int], ratio: int, allocate: Allocate
    ) -> "IndexPages":
        return cls(allocate(shape, FLOATS[kind]), table, kind, ratio)

    @property
    def most_groups(self) -> int:
        return self.table.shape[1] * self.keys.shape[1]

    @property
    def constants(self) -> dict[str, Constant]:
        return {"Cache": self.kind, "kSize": self.keys.shape[2], "kRatio": self.ratio}

    @property
    def arguments(self) -> dict[str, Tensor | int]:
        return {
            "pool": self.keys.view(torch.uint8),
            "page_table": self.table,
            "table_stride": self.table.stride(0),
            "page_groups": self.keys.shape[1],
        }

    def places(self, slot: int, groups: range) -> tuple[Tensor, Tensor]:
        numbers = torch.arange(groups.start, groups.stop, device=self.keys.device)
        return self.table[slot, numbers // self.keys.shape[1]].long(), numbers % self.keys.shape[1]
