"""Scales or zero points that are stored for a tensor, a row, a group or a block."""

import math

import torch
from torch import Tensor

from xrun.kernels.layouts.operand import divide_up
from xrun.quant.formats.config import QuantConfig
from xrun.quant.formats.stored import MatrixReader, Tensors

_USUAL_HEIGHT = 128


def block_height(settings: QuantConfig) -> object:
    """Shapes cannot tell two blocks of 96 rows from one of 128 and a short one."""
    blocks = [settings.values.get("weight_block_size")]
    for scheme in settings.table("config_groups").values():
        weights = scheme.get("weights") if isinstance(scheme, dict) else None
        blocks.append(weights.get("block_structure") if isinstance(weights, dict) else None)
    return next((block[0] for block in blocks if isinstance(block, list) and block), None)


def by_blocks(
    tensors: Tensors, name: str, rows: int, dtypes: tuple[torch.dtype, ...], height: object = None
) -> tuple[MatrixReader, int]:
    """The values for each row, and how many groups a row has. `height` is the config's word."""
    shape = tensors.claim(name, tensors.info(name).shape, dtypes).shape
    bands, groups = (math.prod(shape), 1) if len(shape) < 2 else tensors.matrix_shape(name)
    heights = (height, _USUAL_HEIGHT, divide_up(rows, max(bands, 1)))
    fitting = [n for n in heights if type(n) is int and n > 0 and divide_up(rows, n) == bands]
    if not fitting:
        raise tensors.misshapen(name, f"which does not fit {rows} rows")

    def read(wanted: slice, columns: slice) -> Tensor:
        band_of = torch.arange(wanted.start, wanted.stop) // fitting[0]
        return tensors.read(name).reshape(bands, groups)[band_of, columns]

    return read, groups
