"""The activations that join a gated MLP's gate and up projections. Mirrors sycl/gates.hpp."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

CLAMPED_SLOPE, CLAMPED_LIMIT = 1.702, 7.0


def _clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.clamp(max=CLAMPED_LIMIT), up.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT)
    return gate * (CLAMPED_SLOPE * gate).sigmoid() * (up + 1)


ACTIVATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Silu": lambda gate, up: F.silu(gate) * up,
    "Gelu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "ExactGelu": lambda gate, up: F.gelu(gate) * up,
    "Tanh": lambda gate, up: gate.tanh() * up,
    "Clamped": _clamped,
}
