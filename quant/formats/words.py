"""Integers packed into 32-bit words, lowest first."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xrun.kernels.layouts.operand import divide_up
from xrun.quant.formats.stored import MatrixReader, Tensors


def count_bits(tensors: Tensors, words: int, values: int) -> int:
    """The bits of each value, from the words that hold so many of them."""
    for bits in (4, 8):
        if words == divide_up(values * bits, 32):
            return bits
    if (bits := round(words * 32 / values)) in (1, 2, 3, 5, 6, 7):
        raise tensors.unsupported(f"{bits}-bit")
    return 4  # The check of its shape will say what is wrong.


def unpacked(
    words: MatrixReader, bits: int, *, axis: int, order: Sequence[int] = ()
) -> MatrixReader:
    """The values of words that are packed along `axis`. `order` says where each one lies."""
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
