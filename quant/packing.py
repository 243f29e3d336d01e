"""Fills a PackedWeight from a stored one, a few megabytes at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.backend import Backend
from xrun.kernels.operand import divide_up
from xrun.kernels.ops import Quantize
from xrun.kernels.packed import FLOATS, PANEL, PackedWeight
from xrun.progress import Advance
from xrun.quant.stored import Stored

_CHUNK_WEIGHTS = 1 << 22

# Multiples of the plain step's inverse to try. Above 1 they clip the extreme weight.
STRETCHES = {
    "int4": (1.0, 0.88, 0.91, 0.94, 0.97, 1.03, 1.06, 1.09, 1.12, 1.16, 1.2),
    "int8": (1.0, 0.994, 0.988, 0.982),
}


def pack(stored: Stored, out: PackedWeight, backend: Backend, advance: Advance) -> None:
    step = divide_up(_CHUNK_WEIGHTS, PANEL * out.width)
    for first in range(0, out.panels, step):
        chunk = out[first : first + step]
        rows = stored.read(slice(first * PANEL, (first + chunk.panels) * PANEL))
        values = _pad(rows.codes.to(out.codes.device), chunk.panels * PANEL, out.width)
        if out.format.group:
            _quantize(values, chunk, backend)
        else:
            chunk.write(values.to(FLOATS[out.format.kind]), None, None)
        advance(chunk.nbytes)


def _quantize(values: Tensor, out: PackedWeight, backend: Backend) -> None:
    device = values.device
    source = torch.empty(out.panels, out.width, PANEL, device=device)
    source.copy_(values.unflatten(0, (-1, PANEL)).mT)
    # `out` may be every other panel, and the kernel writes whole tensors.
    whole = out.map(lambda part: part.new_empty(part.shape))
    stretches = torch.tensor(STRETCHES[out.format.kind], device=device)
    backend.run(Quantize(source=source, stretches=stretches, out=whole))
    backend.wait()
    for target, result in zip(out.tensors, whole.tensors, strict=True):
        target.copy_(result)


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))
