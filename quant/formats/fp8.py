"""FP8 weights, with scales by block, channel or tensor."""

import torch

from xrun.kernels.layouts.packed import FLOAT_NAMES
from xrun.quant.formats.blocks import block_height, by_blocks
from xrun.quant.formats.config import QuantConfig
from xrun.quant.formats.stored import SCALE_DTYPES, Stored, Tensors

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def open_fp8(
    tensors: Tensors, settings: QuantConfig, module: str, rows: int, columns: int
) -> Stored:
    dtype = tensors.claim(codes := f"{module}.weight", (rows, columns), FP8_DTYPES).dtype
    # In spite of its name, the first is multiplied in too.
    names = (f"{module}.weight_scale_inv", f"{module}.weight_scale")
    name = next((each for each in names if each in tensors), names[1])
    if tensors.info(name).dtype in (torch.uint8, torch.float8_e8m0fnu):
        raise tensors.unsupported("MXFP8")
    scales, groups = by_blocks(tensors, name, rows, SCALE_DTYPES, block_height(settings))
    return Stored(
        kind=FLOAT_NAMES[dtype],
        codes=tensors.grid(codes),
        group=settings.group_size(module, columns, groups),
        scale=FLOAT_NAMES[tensors.info(name).dtype],
        scales=scales,
    )
