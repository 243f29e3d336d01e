"""Unpacks GGUF's quantized blocks into codes, scales and subscales, without loss."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.checkpoint.gguf.header import dequantize
from xrun.kernels.layouts.operand import BLOCK
from xrun.kernels.layouts.packed import Format
from xrun.quant.formats.stored import MatrixReader, Stored, Tensors

Bytes = NDArray[np.uint8]
# extracts one field from GGUF blocks, given as [blocks, bytes]
Part = Callable[[Bytes], NDArray[Any]]


class _Layout(NamedTuple):
    format: Format  # Its group size is the size of a GGUF block.
    scales: Part
    codes: Part
    subscales: Part | None = None


def _fields(data: Bytes, bits: int, run: int) -> Bytes:
    """Unpack `bits`-bit fields. Each `run` bytes give all their lowest fields, then the next."""
    runs = data.reshape(len(data), -1, 1, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (runs >> shifts & (1 << bits) - 1).reshape(len(data), -1).astype(np.uint8, copy=False)


def _halves(start: int, *signs: int) -> Part:
    """A reader of a GGUF block's float16 scale, and any offset, at byte `start`, times `signs`."""
    end = start + 2 * len(signs)
    return lambda blocks: blocks[:, start:end].copy().view(np.float16) * np.array(signs, np.float16)


def _nibbles(start: int) -> Part:
    return lambda blocks: _fields(blocks[:, start:], 4, 16)


def _five_bits(start: int) -> Part:
    return lambda x: _nibbles(start + 4)(x) | _fields(x[:, start : start + 4], 1, 1) << 4


def _six_bit_pairs(blocks: Bytes) -> Bytes:
    """Unpack the eight 6-bit scales and minimums of each Q4_K or Q5_K block.

    The last four of each keep their top two bits in the bytes of the first four.
    """
    first, shared = blocks[:, 4:12].reshape(-1, 2, 4), _fields(blocks[:, 12:16], 4, 4)
    both = np.concatenate([first & 63, shared.reshape(-1, 2, 4) | first >> 6 << 4], 2)
    return both.swapaxes(1, 2).reshape(len(blocks), -1).astype(np.uint8, copy=False)


def _integers(name: str, place: int, unit: float, format: Format) -> _Layout:
    """The layout of a GGUF type whose weight is integer × subscale × `unit` × a float16 scale.

    With that scale, at byte `place`, set to 1, the gguf package gives integer × subscale, and each
    sub-block's greatest common divisor separates the two. So xrun needs no codebooks for these
    types.
    """

    def factored(blocks: Bytes) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
        plain = blocks.copy()
        plain[:, place : place + 2] = np.array([1], np.float16).view(np.uint8)
        products = (dequantize(name, plain) / unit).astype(np.int16)
        products = products.reshape(len(blocks), -1, format.subblock)
        subscales = _byte_divisors()[np.gcd.reduce(products, 2)]
        return products // subscales[..., None] + (1 << format.bits - 1), subscales

    return _Layout(
        format,
        lambda blocks: _halves(place, 1)(blocks).astype(np.float32) * np.float32(unit),
        lambda blocks: factored(blocks)[0].astype(np.uint8),
        lambda blocks: factored(blocks)[1].astype(np.uint8),
    )


@cache
def _byte_divisors() -> NDArray[np.int16]:
    """A table of each integer below 4096's largest divisor that fits in a signed byte."""
    largest = np.ones(1 << 12, np.int16)
    for divisor in range(2, 128):
        largest[::divisor] = divisor
    return largest


_SMALL = partial(Format, group=32, scale="float16")
_LARGE = partial(Format, group=256, scale="float16")
_WIDENED = partial(Format, group=256, scale="float32")
LAYOUTS = {
    "Q4_0": _Layout(_SMALL("int4"), _halves(0, 1), _nibbles(2)),
    "Q4_1": _Layout(_SMALL("int4", offsets=True), _halves(0, 1, -1), _nibbles(4)),
    "Q5_0": _Layout(_SMALL("int5"), _halves(0, 1), _five_bits(2)),
    "Q5_1": _Layout(_SMALL("int5", offsets=True), _halves(0, 1, -1), _five_bits(4)),
    "Q8_0": _Layout(_SMALL("int8"), _halves(0, 1), lambda x: x[:, 2:] ^ 128),
    "IQ4_NL": _Layout(_SMALL("nl4"), _halves(0, 1), _nibbles(2)),
    "MXFP4": _Layout(_SMALL("e2m1", scale="e8m0"), lambda x: x[:, :1], _nibbles(1)),
    "Q2_K": _Layout(
        _LARGE("int4", offsets=True, subblock=16),
        _halves(80, 1, 1),
        lambda x: _fields(x[:, 16:80], 2, 32),
        lambda x: _fields(x[:, :16], 4, 1),
    ),
    "Q3_K": _Layout(
        _LARGE("int4", subblock=16),
        _halves(108, 1),
        lambda x: (_fields(x[:, 32:96], 2, 32) | _fields(x[:, :32], 1, 32) << 2) + 4,
        lambda x: (_fields(x[:, 96:104], 4, 8) | _fields(x[:, 104:108], 2, 4) << 4) - 32,
    ),
    "Q4_K": _Layout(
        _LARGE("int4", offsets=True, subblock=32),
        _halves(0, 1, 1),
        lambda x: _fields(x[:, 16:], 4, 32),
        _six_bit_pairs,
    ),
    "Q5_K": _Layout(
        _LARGE("int5", offsets=True, subblock=32),
        _halves(0, 1, 1),
        lambda x: _fields(x[:, 48:], 4, 32) | _fields(x[:, 16:48], 1, 32) << 4,
        _six_bit_pairs,
    ),
    "Q6_K": _Layout(
        _LARGE("int6", subblock=16),
        _halves(208, 1),
        lambda x: _fields(x[:, :128], 4, 64) | _fields(x[:, 128:192], 2, 32) << 4,
        lambda x: x[:, 192:208],
    ),
    "IQ4_XS": _Layout(
        _LARGE("nl4", subblock=32),
        _halves(0, 1),
        _nibbles(8),
        lambda x: (_fields(x[:, 4:8], 4, 1) | _fields(x[:, 2:4], 2, 1) << 4) - 32,
    ),
    "IQ3_S": _integers("IQ3_S", 0, 1, _WIDENED("int5", subblock=32)),
    "IQ3_XXS": _integers("IQ3_XXS", 0, 1 / 4, _WIDENED("int8", subblock=32)),
    "IQ2_S": _integers("IQ2_S", 0, 1 / 8, _WIDENED("int8", subblock=16)),
    "IQ2_XS": _integers("IQ2_XS", 0, 1 / 8, _WIDENED("int8", subblock=16)),
    "IQ2_XXS": _integers("IQ2_XXS", 0, 1 / 8, _WIDENED("int8", subblock=32)),
    "IQ1_S": _integers("IQ1_S", 0, 1 / 8, _WIDENED("int5", subblock=32)),
    "TQ1_0": _integers("TQ1_0", 52, 1, _WIDENED("int4", subblock=32)),
    "TQ2_0": _integers("TQ2_0", 64, 1, _WIDENED("int4", subblock=32)),
}


def open_ggml(tensors: Tensors, name: str, rows: int, columns: int) -> Stored:
    info = tensors.claim(name, (rows, columns), (torch.uint8,))
    runs = list(info.column_order or [0])

    def reader(part: Part, block: int, repeats: int = 1) -> MatrixReader:
        def read(own_rows: slice, own_columns: slice) -> Tensor:
            data = tensors.read(name)[own_rows].numpy()
            found = part(data.reshape(len(data) * (columns // block), -1))
            found = found.repeat(repeats, 0) if repeats > 1 else found
            found = found.reshape(len(data), len(runs), -1)
            found = found[:, runs] if info.column_order else found
            return torch.from_numpy(found.reshape(len(data), -1)[:, own_columns].copy())

        return read

    layout = LAYOUTS.get(info.blocks)
    floats = reader(partial(dequantize, info.blocks), columns)
    scale = f"{name}_scale"
    if scale in tensors:
        tensors.claim(scale, (1,))
        return Stored(
            kind="float32", codes=lambda *part: floats(*part) * tensors.read(scale), inexact=True
        )
    if layout is None or columns // len(runs) % BLOCK:
        return Stored(kind="float32", codes=floats, inexact=True)
    format, block = layout.format, layout.format.group
    # If permuting the columns splits a block, each piece gets a copy of the block's scale.
    group = math.gcd(block, columns // len(runs))
    return Stored(
        kind=format.kind,
        codes=reader(layout.codes, block),
        group=group,
        scale=format.scale,
        scales=reader(layout.scales, block, block // group),
        offsets=format.offsets,
        subblock=format.subblock,
        subscales=layout.subscales and reader(layout.subscales, block),
    )
