"""The one layout that weights have in memory. The other side is Packing in sycl/layouts.hpp."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.kernels.operand import BLOCK, divide_up, round_up
from xrun.kernels.source import Constant

PANEL = 32  # output rows that lie side by side, one for each lane

# The number types that kernels store, under the names that they have in sycl/numbers.hpp.
FLOATS = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
FLOAT_NAMES = {dtype: name for name, dtype in FLOATS.items()}
INTEGER_BITS = {"int4": 4, "int8": 8}

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True)
class Format:
    """weight = (code - zero) × scale. Without stored zeros, integers count from their middle."""

    kind: str  # a key of FLOATS or INTEGER_BITS
    group: int = 0  # columns that share a scale, a multiple of BLOCK; 0 for no scales
    scale: str = "float32"
    zeros: bool = False

    @property
    def is_integer(self) -> bool:
        return self.kind in INTEGER_BITS

    @property
    def bits(self) -> int:
        return INTEGER_BITS.get(self.kind) or 8 * FLOATS[self.kind].itemsize

    @property
    def constants(self) -> dict[str, Constant]:
        return {"Weight": self.kind, "Scale": self.scale, "kZeros": self.zeros}

    def __str__(self) -> str:
        kind = f"fp8 {self.kind}" if self.kind in ("e4m3", "e5m2") else self.kind
        group = f" group {self.group}" if self.group else ""
        return f"{kind}{group}{' with zero points' if self.zeros else ''}"


@dataclass(frozen=True)
class PackedWeight:
    """A matrix [rows, columns], padded to whole panels and blocks with weights of zero."""

    format: Format
    codes: Tensor  # int32 [panels, words, PANEL]
    scales: Tensor | None  # [panels, groups, PANEL]
    zeros: Tensor | None  # uint8, the same shape

    @classmethod
    def empty(cls, format: Format, rows: int, columns: int, allocate: Allocate) -> "PackedWeight":
        panels, width = divide_up(rows, PANEL), round_up(columns)
        grouped = (panels, divide_up(width, format.group or width), PANEL)
        return cls(
            format,
            allocate((panels, width * format.bits // 32, PANEL), torch.int32),
            allocate(grouped, FLOATS[format.scale]) if format.group else None,
            allocate(grouped, torch.uint8) if format.zeros else None,
        )

    @property
    def panels(self) -> int:
        return self.codes.shape[0]

    @property
    def width(self) -> int:
        return self.codes.shape[1] * 32 // self.format.bits

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.codes, self.scales, self.zeros) if part is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def arguments(self) -> dict[str, Tensor | int | None]:
        """What every kernel that reads a weight takes."""
        return {
            "codes": self.codes,
            "scales": self.scales,
            "zeros": self.zeros,
            "blocks": self.width // BLOCK,
            "group_blocks": (self.format.group or self.width) // BLOCK,
        }

    def __getitem__(self, panels: slice | Tensor) -> "PackedWeight":
        return self.map(lambda part: part[panels])

    def map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        others = (None if part is None else change(part) for part in (self.scales, self.zeros))
        return PackedWeight(self.format, change(self.codes), *others)

    def write(self, codes: Tensor, scales: Tensor | None, zeros: Tensor | None) -> None:
        """Pack whole panels: codes [rows, width], as uint8 for integers; others [rows, groups]."""
        if self.format.bits == 4:
            halves = codes.unflatten(1, (-1, 2, 4))
            codes = (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
        words = codes.contiguous().view(torch.int32)
        for packed, plain in ((self.codes, words), (self.scales, scales), (self.zeros, zeros)):
            if packed is not None and plain is not None:
                packed.copy_(plain.unflatten(0, (-1, PANEL)).mT)

    def dequantize(self) -> Tensor:
        """float32 [panels * PANEL, width]"""
        codes = _rows(self.codes).view(FLOATS.get(self.format.kind, torch.uint8))
        if self.format.bits == 4:
            quads = codes.unflatten(1, (-1, 4))
            codes = torch.cat([quads & 15, quads >> 4], -1).flatten(1)
        weight = codes.float()
        if self.format.is_integer:
            middle = 1 << (self.format.bits - 1)
            weight -= middle if self.zeros is None else self._spread(self.zeros)
        return weight if self.scales is None else weight * self._spread(self.scales)

    def _spread(self, grouped: Tensor) -> Tensor:
        return _rows(grouped).float().repeat_interleave(self.format.group, 1)[:, : self.width]


def _rows(panels: Tensor) -> Tensor:
    return panels.mT.contiguous().flatten(0, 1)
