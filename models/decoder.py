"""The frame that every family shares: embedding, blocks, a last norm and the output head."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import Operand
from xrun.models.cache import Stateful
from xrun.models.config import Config
from xrun.models.drafters.mtp import MtpNetwork
from xrun.models.layers.basic import Linear, ResidualUpdate, RMSNorm
from xrun.models.layers.block import Block, Layer, Mixer, Sublayers
from xrun.models.layers.embedding import Embedding
from xrun.models.layers.rope import Angles
from xrun.models.step import Step
from xrun.models.vision.image_layout import ImageLayout
from xrun.models.vision.tower import Tower
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec


class Decoder:
    images: ImageLayout | None = None  # if the checkpoint has a vision tower
    tower: Tower | None = None  # if it is loaded
    # What makes the residual stream of the embeddings, if more is to be done first.
    prelude: Callable[[Step, Tensor], Tensor] | None = None

    def __init__(
        self,
        config: Config,
        loader: Loader,
        choose: Callable[[int, str], Sublayers],
        *,
        name: str = "model",
        head_name: str = "lm_head",
        block: Callable[[Config, Loader, str, Sublayers], Layer] = Block,
        embedding_gain: float = 1.0,
        logits_gain: float = 1.0,
        logits_cap: float | None = None,
        norm: Callable[[Step, Tensor, ResidualUpdate | None], Operand] | None = None,
        mtp: MtpNetwork | None = None,
    ) -> None:
        """`choose` gives a layer's parts, from its number and its name in the checkpoint."""
        self.config, self.vocabulary = config, config.vocabulary
        self._vision, self._cap = loader.policy.vision, logits_cap

        self.own_tokens = loader.shard.columns(config.vocabulary)
        size, own = (config.vocabulary, config.hidden), (self.own_tokens,)
        table = LinearSpec(f"{name}.embed_tokens", *size, role="embedding", own_rows=own)
        # A head on disk is used whatever the config says.
        tied = config.tied and not loader.has(head_name)
        if config.tied and loader.has(head_name) and not loader.has(table.name):
            tied, table = True, replace(table, name=head_name)
        head = replace(table, name=table.name if tied else head_name, role="head")
        self.lm_head = self.draft_lm_head = Linear(loader, head)
        self.embedding = Embedding(config, loader, table, self.lm_head if tied else None)
        self.embedding_gain = embedding_gain

        self.layers = []
        for number in range(config.layers):
            layer = f"{name}.layers.{number}"
            self.layers.append(block(config, loader, layer, choose(number, layer)))
        # The head is linear, and may be quantized or tied, so its input takes the gain.
        self.norm = norm or RMSNorm(config, loader, f"{name}.norm", logits_gain)

        self.mtp = mtp
        if loader.policy.draft_copy and not loader.is_quantized(head):
            self.draft_lm_head = Linear(loader, replace(head, role="draft"))
        # The first of several heads serves for every draft.
        loader.ignore(r"mtp\.layers\.[1-9]\d*\..*" if self.mtp else r"mtp\..*")

        layers = [*self.layers, *([mtp.layer] if mtp else [])]
        self.mixers: list[Mixer] = [layer.mixer for layer in layers]
        self.experts = [layer.experts for layer in self.layers if layer.experts]
        self.host_experts = [each for each in self.experts if each.on_host]
        self.stateful: list[Stateful] = [each for layer in layers for each in layer.stateful]
        self.ropes = list(dict.fromkeys(mixer.rope for mixer in self.mixers if mixer.rope))
        context = min((rope.context for rope in self.ropes), default=config.context)
        self.window = max(mixer.window or 0 for mixer in self.mixers)
        # A family that has no window layers cannot honour one that its config names.
        self.context = context if self.window else min(context, config.window or context)

    @property
    def axes(self) -> int:
        return self.images.axes if self.images and self._vision else 1

    def __call__(self, step: Step) -> Operand:
        """The hidden state of each row, after the last norm."""
        residual = self.embed(step)
        residual = self.prelude(step, residual) if self.prelude else residual
        angles, update = self.rope(step), None
        for number, layer in enumerate(self.layers):
            update = layer(step, residual, update, angles, step.taps.get(number - 1))
        hidden = self.norm(step, residual, update)
        if tap := step.taps.get(len(self.layers) - 1):  # transformers gives the last one normed.
            step.run(ops.Gather(x=hidden.values, out=tap))
        return hidden

    def rope(self, step: Step) -> Angles:
        """Layers that share a rope share its angles."""
        return {rope: rope(step, f"angles {number}") for number, rope in enumerate(self.ropes)}

    def embed(self, step: Step, gain: float | None = None) -> Tensor:
        out = step.workspace.take("residual", step.rows, self.embedding.width)
        step.run(self.embedding.op(step.tokens, gain or self.embedding_gain, out))
        for top, count, values, span in step.embeddings:
            start, end = max(top, span.start), min(top + count, span.stop)
            if start < end:
                x = None if values is None else values[start - top : end - top]
                step.run(ops.Paste(x=x, out=out[start:end, : self.config.hidden]))
        return step.summed(out)

    def logits(self, step: Step, hidden: Operand, draft_head: Linear | None = None) -> Tensor:
        """For this rank's tokens."""
        head = draft_head or self.lm_head
        out = head(step, hidden, "draft logits" if draft_head else "logits")
        if self._cap:
            step.run(ops.SoftCap(x=out, cap=self._cap))
        return head.split(out)[0]
