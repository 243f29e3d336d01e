"""The tokens and rotary positions that images take in a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Grid = tuple[int, int]  # height and width, in patches


@dataclass(frozen=True, kw_only=True)
class ImageLayout(ABC):
    token_id: int  # the id of the placeholder token that stands for an image in a prompt
    patch: int  # pixels along a patch's side
    merge: int  # A square of this many patches a side merges into one token.
    values: int  # numbers in a flattened patch
    axes: int  # the number of coordinates in a rotary position

    @abstractmethod
    def tokens(self, grid: Grid) -> int: ...

    @abstractmethod
    def positions(self, length: int, images: Sequence[tuple[int, Grid]]) -> NDArray[np.int32]:
        """Rotary positions [length, axes] of a prompt, given each image's start and grid."""

    @abstractmethod
    def processor(self, settings: dict[str, Any]) -> Any:
        """transformers' image processor for Pillow, given the checkpoint's settings for it."""

    def counting(self, length: int) -> NDArray[np.int32]:
        """The rotary positions of text with no images: 0, 1, 2... on every axis."""
        return np.arange(length, dtype=np.int32)[:, None].repeat(self.axes, 1)


class ImageEmbedding(NamedTuple):
    """An image's embeddings, which replace its placeholder tokens'. A step may cover only some."""

    first_row: int
    rows: int
    values: Tensor | None  # [rows, hidden]. Only rank 0 has them, and the others add zeros.
    span: range  # the step's rows that belong to the image's sequence
