"""Fills a PackedWeight from a stored one, a few megabytes at a time."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.backend import Backend
from xrun.kernels.operand import divide_up
from xrun.kernels.ops import Quantize
from xrun.kernels.packed import FLOATS, PANEL, PackedWeight
from xrun.progress import Advance
from xrun.quant.columns import Columns
from xrun.quant.stored import Grid

_CHUNK_WEIGHTS = 1 << 22

# Multiples of the plain step's inverse to try. Above 1 they clip the extreme weight.
STRETCHES = {
    "int4": (1.0, 0.88, 0.91, 0.94, 0.97, 1.03, 1.06, 1.09, 1.12, 1.16, 1.2),
    "int8": (1.0, 0.994, 0.988, 0.982),
    "e4m3": (1.0, 0.9, 0.8, 0.7, 0.6),
}


@dataclass(frozen=True)
class Packing:
    columns: Columns
    rows: int
    out: PackedWeight

    @property
    def quantizes(self) -> bool:
        return bool(self.out.format.group and not self.columns.stored.group)

    def run(self, backend: Backend, advance: Advance) -> None:
        order = self.columns.order().clamp(min=0) if self.columns.rearranged else None
        step = divide_up(_CHUNK_WEIGHTS, PANEL * self.out.width)
        for first in range(0, self.out.panels, step):
            chunk = self.out[first : first + step]
            rows = slice(first * PANEL, min((first + chunk.panels) * PANEL, self.rows))
            self._fill(chunk, rows, order, backend)
            advance(chunk.nbytes)

    def _fill(self, out: PackedWeight, rows: slice, order: Tensor | None, backend: Backend) -> None:
        stored, height, device = self.columns.stored, out.panels * PANEL, out.codes.device
        codes = stored.codes(rows, slice(0, self.columns.count))
        if stored.group:
            codes = codes.view(torch.uint8)
        if order is not None:
            codes = codes[:, order]  # Padding may hold any weight, since its input is zero.
        codes = _pad(codes.to(device), height, out.width)
        if self.quantizes:
            _quantize(codes, out, backend)
        elif not stored.group:
            out.write(codes.to(FLOATS[out.format.kind]), None, None)
        else:
            groups = divide_up(out.width, out.format.group)

            def grouped(grid: Grid | None) -> Tensor | None:
                return grid and _pad(grid(rows, slice(0, groups)).to(device), height, groups)

            out.write(codes, grouped(stored.scales), grouped(stored.zeros))


def _quantize(values: Tensor, out: PackedWeight, backend: Backend) -> None:
    source = torch.empty(out.panels, out.width, PANEL, dtype=torch.float32, device=values.device)
    source.copy_(values.unflatten(0, (-1, PANEL)).mT)
    # `out` may be every other panel, and the kernel writes whole tensors.
    whole = out.map(lambda part: part.new_empty(part.shape))
    stretches = source.new_tensor(STRETCHES[out.format.kind])
    op = Quantize(source=source, stretches=stretches, out=whole)
    backend.prepare([lambda run: run(op)])
    backend.run(op)
    backend.wait()
    for target, result in zip(out.tensors, whole.tensors, strict=True):
        target.copy_(result)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))
