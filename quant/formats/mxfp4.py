"""MXFP4 as gpt-oss is published: two codes to a byte, and a power of two for each 32."""

import torch
from torch import Tensor

from xrun.kernels.layouts.operand import BLOCK, divide_up
from xrun.quant.formats.stored import Stored, Tensors


def open_mxfp4(tensors: Tensors, module: str, rows: int, columns: int) -> Stored:
    blocks, scales = f"{module}.weight_blocks", f"{module}.weight_scales"
    shape = (rows, divide_up(columns, BLOCK))
    tensors.claim(blocks, (*shape, BLOCK // 2), (torch.uint8,))
    tensors.claim(scales, shape, (torch.uint8,))

    def codes(own_rows: slice, own_columns: slice) -> Tensor:
        pairs = tensors.read(blocks)[own_rows]
        return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)[:, own_columns]

    return Stored(kind="e2m1", codes=codes, group=BLOCK, scale="e8m0", scales=tensors.grid(scales))
