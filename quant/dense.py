"""Weights that are stored as plain floats."""

import torch

from xrun.kernels.packed import FLOAT_NAMES, Format
from xrun.quant.stored import Rows, Stored, Tensors


def open_dense(tensors: Tensors, module: str, shape: tuple[int, int]) -> Stored:
    name = f"{module}.weight"
    dtype = tensors.claim(name, shape).dtype
    kind = FLOAT_NAMES[torch.float32 if dtype == torch.float64 else dtype]
    return Stored(format=Format(kind), read=lambda rows: Rows(tensors.read(name)[rows]))
