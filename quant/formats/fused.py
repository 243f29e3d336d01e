"""Experts that are stored in one tensor, shown as if each had its own."""

from functools import partial
from operator import itemgetter

from torch import Tensor

from xrun.quant.formats.stored import Tensors

# The name that each fused tensor's ending has on a single module.
_ENDINGS = {"": "weight", "_scale_inv": "weight_scale_inv", "_scale": "weight_scale"}
_ALTERNATING = {  # with the stack's number of axes
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_blocks", 4),
    "_scales": ("weight_scales", 3),
    "_scale_inv": ("weight_scale_inv", 3),
}
# Under the module that holds a layer's experts. Granite's releases have the last two.
_HALVES = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.down_proj": ("down_proj",),
    "input_linear.weight": ("gate_proj", "up_proj"),
    "output_linear.weight": ("down_proj",),
}


def unfuse(tensors: Tensors, prefix: str, experts: int) -> None:
    for fused, modules in _HALVES.items():
        for ending, single in _ENDINGS.items():
            # One that is claimed has been taken apart in another way.
            if (name := f"{prefix}.{fused}{ending}") not in tensors.unclaimed:
                continue
            shape = tensors.info(name).shape
            is_stack = len(shape) == 3 and all(shape) and shape[0] == experts
            if not is_stack or (shape[1] > 1 and shape[1] % len(modules)):
                raise tensors.misshapen(name, f"which does not fit {experts} experts")
            height = max(shape[1] // len(modules), 1)  # One scale may serve both halves.
            for half, module in enumerate(modules):
                first = half * height % shape[1]
                rows = itemgetter(slice(first, first + height))
                tensors.add_aliases(f"{prefix}.experts.*.{module}.{single}", name, rows)


def unfuse_alternating(tensors: Tensors, prefix: str, experts: int) -> None:
    """gpt-oss's, whose outputs alternate between gate and up. Its floats are transposed."""
    for fused in ("experts.gate_up_proj", "experts.down_proj"):
        if f"{prefix}.{fused}_scale" in tensors:  # Nothing says which way these lie.
            raise tensors.unsupported("stacked FP8 or INT8 gpt-oss")
        for ending, (single, axes) in _ALTERNATING.items():
            if (name := f"{prefix}.{fused}{ending}") not in tensors:
                continue
            if len(shape := tensors.info(name).shape) != axes or shape[0] != experts:
                raise tensors.misshapen(name, f"which does not fit {experts} experts")
            for half, module in enumerate(modules := _HALVES[fused]):
                by_block = ending == "_scale_inv"  # A block has rows of both halves.
                rows = slice(None) if by_block else slice(half, None, len(modules))
                view = partial(_rows, rows, by_block or not ending)
                tensors.add_aliases(f"{prefix}.experts.*.{module}.{single}", name, view)


def _rows(rows: slice, transposed: bool, stored: Tensor) -> Tensor:
    return (stored.T if transposed else stored)[rows]
