"""Experts that are stored in one tensor, shown as if each had its own."""

from xrun.quant.formats.stored import Tensors

# The name that each fused tensor's ending has on a single module.
_ENDINGS = {"": "weight", "_scale_inv": "weight_scale_inv", "_scale": "weight_scale"}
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
            if (name := f"{prefix}.{fused}{ending}") not in tensors:
                continue
            shape = tensors.info(name).shape
            is_stack = len(shape) == 3 and all(shape) and shape[0] == experts
            if not is_stack or (shape[1] > 1 and shape[1] % len(modules)):
                raise tensors.misshapen(name, f"which does not fit {experts} experts")
            height = max(shape[1] // len(modules), 1)  # One scale may serve both halves.
            for expert in range(experts):
                for half, module in enumerate(modules):
                    first = half * height % shape[1]
                    alias = f"{prefix}.experts.{expert}.{module}.{single}"
                    tensors.add_alias(alias, name, expert, slice(first, first + height))
