"""transformers' logits when matmuls with integer weights round their inputs to 8 bits.

xrun rounds so unless the dtype is float32. The rule is restated here, with none of xrun's code.
"""

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tests.support.oracle import reference_logits, reference_model

BLOCK = 32


def to_8_bits(x):
    """Each block of a row has a scale of its own, which takes its extreme to 127."""
    width = x.shape[-1]
    blocks = F.pad(x, (0, -width % BLOCK)).unflatten(-1, (-1, BLOCK))
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., :width]


class RoundingInputs(TorchFunctionMode):
    """Rounds the input of each matmul with one of `weights`, or with one expert of such a stack."""

    def __init__(self, weights):
        super().__init__()
        self._addresses = {each.untyped_storage().data_ptr() for each in weights}

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in ("linear", "matmul", "__matmul__", "_grouped_mm", "grouped_mm"):
            x, weight, *others = arguments
            if weight.untyped_storage().data_ptr() in self._addresses:
                arguments = to_8_bits(x), weight, *others
        return function(*arguments, **(keywords or {}))


def logits_with_rounded_inputs(held, source, tokens, images=(), cache=None, only_head=False):
    """As `reference_logits` for `held`, the dequantized copy of the checkpoint `source`.

    A weight counts as integer if it differs from the source's by more than a 16-bit float rounds.
    Beside FP8 layers, `only_head` is integer.
    """
    tower = {"tower": True} if images else {}
    model = reference_model(str(held), **tower)
    weights = [model.lm_head.weight]
    if not only_head:
        originals = reference_model(str(source), **tower).state_dict()
        weights = [
            weight
            for name, weight in model.state_dict().items()
            if not torch.allclose(weight, originals[name], rtol=2**-7, atol=1e-6)
        ]
    with RoundingInputs(weights):
        return reference_logits(held, tokens, images, cache)
