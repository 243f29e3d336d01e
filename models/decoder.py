"""The frame that every family shares: embedding, blocks, a last norm and the output head."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.operand import Operand
from xrun.models.cache import Stateful
from xrun.models.config import Config
from xrun.models.layers import Linear, RMSNorm
from xrun.models.rope import Rope
from xrun.models.step import Step
from xrun.quant.loader import Loader, Part


class Mixer(Stateful, Protocol):
    def __call__(self, step: Step, x: Operand, angles: Tensor) -> Tensor: ...


FeedForward = Callable[[Step, Operand], Tensor]
# A family's choice for a layer, given its number and its name in the checkpoint.
ChooseParts = Callable[[int, str], tuple[Mixer, FeedForward]]


class Block:
    def __init__(
        self, config: Config, loader: Loader, name: str, parts: tuple[Mixer, FeedForward]
    ) -> None:
        self.mixer, self.feed_forward = parts
        self.input_layernorm = RMSNorm(config, loader, f"{name}.input_layernorm")
        self.post_attention_layernorm = RMSNorm(config, loader, f"{name}.post_attention_layernorm")

    def __call__(
        self, step: Step, residual: Tensor, update: Tensor | None, angles: Tensor
    ) -> Tensor:
        """Returns an update that the next norm adds to the residual stream."""
        update = self.mixer(step, self.input_layernorm(step, residual, update), angles)
        return self.feed_forward(step, self.post_attention_layernorm(step, residual, update))


class Decoder:
    def __init__(
        self, config: Config, loader: Loader, choose: ChooseParts, *, name: str = "model"
    ) -> None:
        self.config, self.vocabulary = config, config.vocabulary
        self.rope = Rope(config, loader)
        self.context = min(self.rope.context, config.window or self.rope.context)

        table, size = f"{name}.embed_tokens", (config.vocabulary, config.hidden)
        # A head on disk is used whatever the config says.
        tied = config.whole.tie_word_embeddings and not loader.has("lm_head")
        self.lm_head = Linear(loader, Part(table if tied else "lm_head", *size, role="head"))
        lookup = self.lm_head if tied else Linear(loader, Part(table, *size, role="embedding"))
        if lookup.matrices[0].order is not None:
            raise config.unsupported("an embedding in activation order or in odd groups")
        self.embed_tokens = lookup.matrices[0].weight

        self.layers = []
        for number in range(config.layers):
            layer = f"{name}.layers.{number}"
            self.layers.append(Block(config, loader, layer, choose(number, layer)))
        self.norm = RMSNorm(config, loader, f"{name}.norm")

    @property
    def mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers]

    def __call__(self, step: Step) -> Operand:
        """The hidden state of each row, after the last norm."""
        residual = step.workspace.take("residual", step.rows, self.embed_tokens.width)
        step.run(ops.Embed(table=self.embed_tokens, tokens=step.tokens, out=residual))
        angles, update = self.rope(step), None
        for layer in self.layers:
            update = layer(step, residual, update, angles)
        return self.norm(step, residual, update)

    def logits(self, step: Step, hidden: Operand) -> Tensor:
        return self.lm_head(step, hidden, "logits")
