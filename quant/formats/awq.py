"""AWQ's packing: codes [K, N / 8] and zeros [K / G, N / 8], with even outputs first in a word."""

import torch

from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.packed import FLOAT_NAMES
from xrun.quant.formats.config import QuantConfig
from xrun.quant.formats.stored import SCALE_DTYPES, Stored, Tensors
from xrun.quant.formats.words import count_bits, unpacked

_PLACES = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}


def open_awq(
    tensors: Tensors, settings: QuantConfig, module: str, rows: int, columns: int
) -> Stored:
    codes, scales, zeros = (f"{module}.{each}" for each in ("qweight", "scales", "qzeros"))
    bits = count_bits(tensors, tensors.matrix_shape(codes)[1], rows)
    groups, words = tensors.matrix_shape(scales)[0], divide_up(rows * bits, 32)
    tensors.claim(codes, (columns, words), (torch.int32,))
    dtype = tensors.claim(scales, (groups, rows), SCALE_DTYPES).dtype
    tensors.claim(zeros, (groups, words), (torch.int32,))
    return Stored(
        kind=f"int{bits}",
        codes=unpacked(tensors.grid(codes, transposed=True), bits, axis=0, order=_PLACES[bits]),
        group=settings.group_size(module, columns, groups),
        scale=FLOAT_NAMES[dtype],
        scales=tensors.grid(scales, transposed=True),
        zeros=unpacked(tensors.grid(zeros, transposed=True), bits, axis=0, order=_PLACES[bits]),
    )
