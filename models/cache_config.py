"""The sizes of the KV cache. The scheduler reads these too, so this file imports no torch."""

from dataclasses import dataclass
from enum import IntEnum


class CacheGroup(IntEnum):
    """Layers in one group share a pool of blocks: block N of the group is row N in each layer."""

    FULL = 0  # Full attention. A block is a page of tokens.
    WINDOW = 1  # Sliding-window attention. A block is a page, freed once the window has passed it.
    STATE = 2  # Recurrent layers. A block is a snapshot of one sequence's state.


@dataclass(frozen=True, kw_only=True)
class Offloading:
    """The blocks in host memory (--kv-offloading-size), which take what the device evicts."""

    pages: int = 0
    window_pages: int = 0
    snapshots: int = 0
    bytes: int = 0  # over all ranks
    pages_a_copy: int = 0  # the size of the device's staging buffer


@dataclass(frozen=True, kw_only=True)
class CacheConfig:
    dtype: str = "float32"
    page_size: int  # in tokens
    prefix_caching: bool = True
    pages: int = 1
    window: int = 0  # in tokens. With 0, window layers are in the full-attention group.
    window_pages: int = 1
    snapshots: int = 0
    offloading: Offloading | None = None

    def blocks(self, group: CacheGroup) -> int:
        return (self.pages, self.window_pages, self.snapshots)[group]

    def host_blocks(self, group: CacheGroup) -> int:
        host = self.offloading or Offloading()
        return (host.pages, host.window_pages, host.snapshots)[group]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def window_pages_for(self, rows: int) -> int:
        """The most pages that a sequence needs in a window layer, for a step of this many rows."""
        return self.pages_for(self.window - 1) + 1 + self.pages_for(rows - 1)
