"""Readers for integers that are packed into 32-bit words, and for scales that rows share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from xrun.kernels.layouts.operand import divide_up
from xrun.quant.formats.stored import MatrixReader, Tensors

_USUAL_BLOCK_HEIGHT = 128


def count_bits(tensors: Tensors, words: int, values: int) -> int:
    """Infer a weight's bit width, given that `values` values are packed into `words` int32s."""
    for bits in (4, 8):
        if words == divide_up(values * bits, 32):
            return bits
    bits = round(words * 32 / values)
    if bits in (1, 2, 3, 5, 6, 7):
        raise tensors.unsupported(f"{bits}-bit")
    return 4  # No bit width fits: the caller's check of the tensor's shape reports the error.


def unpacked(
    words: MatrixReader, bits: int, *, axis: int, order: Sequence[int] = ()
) -> MatrixReader:
    """A reader that unpacks int32s along `axis`, low bits first, or in the field order `order`."""
    each = 32 // bits

    def read(rows: slice, columns: slice) -> Tensor:
        wanted = (rows, columns)[axis]
        held = slice(wanted.start // each, divide_up(wanted.stop, each))
        found = words(held, columns).T if axis == 0 else words(rows, held)
        values = found.flatten().contiguous().view(torch.uint8)
        if bits == 4:
            values = torch.stack([values & 15, values >> 4], 1)
        if order:
            values = values.view(-1, each)[:, order]
        first = wanted.start % each
        values = values.view(len(found), -1)[:, first : first + wanted.stop - wanted.start]
        return values.T if axis == 0 else values

    return read


def by_blocks(
    tensors: Tensors, name: str, rows: int, dtypes: tuple[torch.dtype, ...], height: object = None
) -> tuple[MatrixReader, int]:
    """A reader that expands per-tensor, per-group or per-block scales or zero points to each row.

    Also returns the number of groups in a row. `height` is the config's rows per block.
    """
    shape = tensors.claim(name, tensors.info(name).shape, dtypes).shape
    bands, groups = (math.prod(shape), 1) if len(shape) < 2 else tensors.matrix_shape(name)
    heights = (height, _USUAL_BLOCK_HEIGHT, divide_up(rows, max(bands, 1)))
    fitting = [n for n in heights if type(n) is int and n > 0 and divide_up(rows, n) == bands]
    if not fitting:
        raise tensors.misshapen(name, f"which does not fit {rows} rows")

    def read(wanted: slice, columns: slice) -> Tensor:
        band_of = torch.arange(wanted.start, wanted.stop) // fitting[0]
        return tensors.read(name).reshape(bands, groups)[band_of, columns]

    return read, groups
