"""Weights that are stored as plain floats."""

from xrun.kernels.packed import FLOAT_NAMES
from xrun.quant.formats.stored import Stored, Tensors


def open_dense(tensors: Tensors, module: str, rows: int, columns: int) -> Stored:
    dtype = tensors.claim(name := f"{module}.weight", (rows, columns)).dtype
    return Stored(kind=FLOAT_NAMES.get(dtype, "float32"), codes=tensors.grid(name))
