"""A block is two norms, a mixer and a feed-forward. Each of the two gives its rank's share."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from xrun.kernels.operand import Operand
from xrun.models.cache import Stateful
from xrun.models.config import Config
from xrun.models.layers import RMSNorm
from xrun.models.step import Step
from xrun.quant.loader import Loader


class Mixer(Stateful, Protocol):
    def __call__(self, step: Step, x: Operand, angles: Tensor) -> Tensor: ...


FeedForward = Callable[[Step, Operand], Tensor]
Sublayers = tuple[Mixer, FeedForward]


class Block:
    def __init__(self, config: Config, loader: Loader, name: str, parts: Sublayers) -> None:
        self.mixer, self.feed_forward = parts
        self.input_layernorm = RMSNorm(config, loader, f"{name}.input_layernorm")
        self.post_attention_layernorm = RMSNorm(config, loader, f"{name}.post_attention_layernorm")

    def __call__(
        self, step: Step, residual: Tensor, update: Tensor | None, angles: Tensor
    ) -> Tensor:
        """Returns an update that the next norm adds to the residual stream."""
        x = self.input_layernorm(step, residual, update)
        x = self.post_attention_layernorm(step, residual, step.summed(self.mixer(step, x, angles)))
        return step.summed(self.feed_forward(step, x))
