"""A block is two norms, a mixer and a feed-forward. Each of the two gives its rank's share."""

from functools import partial
from typing import Protocol

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.operand import Operand
from xrun.models.cache import Stateful
from xrun.models.config import Config
from xrun.models.layers import RMSNorm
from xrun.models.rope import Angles, Rope
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import Matrix


class Mixer(Stateful, Protocol):
    readers: list[Matrix]  # all that read `x`, or none if anything else does
    rope: Rope | None

    def __call__(self, step: Step, x: Operand, angles: Angles) -> Tensor: ...


class FeedForward(Protocol):
    readers: list[Matrix]
    inputs: list[Matrix]  # all that read `x`, a router aside

    def __call__(self, step: Step, x: Operand) -> Tensor: ...


Sublayers = tuple[Mixer, FeedForward]


class Block:
    def __init__(self, config: Config, loader: Loader, name: str, parts: Sublayers) -> None:
        self.mixer, self.feed_forward = parts
        self.input_layernorm = RMSNorm(config, loader, f"{name}.input_layernorm")
        self.post_attention_layernorm = RMSNorm(config, loader, f"{name}.post_attention_layernorm")
        loader.weigh(self.mixer.readers, self.input_layernorm.weight)
        loader.weigh(self.feed_forward.inputs, self.post_attention_layernorm.weight)

    def __call__(
        self,
        step: Step,
        residual: Tensor,
        update: Tensor | None,
        angles: Angles,
        tap: Operand | None = None,
    ) -> Tensor:
        """Returns an update that the next norm adds to the residual stream.

        `tap` gets a copy of the stream as the block before left it.
        """
        normed = partial(step.operand, "normed", len(residual), self.input_layernorm.width)
        x = self.input_layernorm(step, residual, update, normed(self.mixer.readers))
        if tap:
            step.run(ops.Gather(x=residual, out=tap))
        update = step.summed(self.mixer(step, x, angles))
        x = self.post_attention_layernorm(step, residual, update, normed(self.feed_forward.readers))
        return step.summed(self.feed_forward(step, x))
