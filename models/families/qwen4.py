"""Qwen4: Qwen3.5's layers on a residual of four streams, with sparse attention and n-grams."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.ops.indexer import LONGEST_CONTEXT
from xrun.models.cache import Stateful
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.drafters import mtp
from xrun.models.layers.attention import QK_NORMS, AttentionSpec
from xrun.models.layers.basic import MLP, Linear, ResidualUpdate, RMSNorm
from xrun.models.layers.block import FeedForward, Sublayers
from xrun.models.layers.deltanet import DeltaNet
from xrun.models.layers.hyper_connections import STREAMS, GroupedNorm, HyperConnection
from xrun.models.layers.moe import Experts
from xrun.models.layers.ngram_embedding import NgramLayer
from xrun.models.layers.rope import Angles, Rope
from xrun.models.layers.sparse_attention import SparseAttention
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec


def build(
    config: Config, loader: Loader, feed_forward: Callable[[str], FeedForward] | None = None
) -> Decoder:
    """`feed_forward` is given its own name."""
    config.norm_offset, bias = 1, config.get("attention_bias", False)
    rope = Rope(config, loader, partial=True)
    spec = AttentionSpec(rope=rope, qkv_bias=bias, out_bias=bias, qk_norms=QK_NORMS, gated=True)

    def mlp(layer: str) -> FeedForward:
        return feed_forward(f"{layer}.mlp") if feed_forward else MLP(config, loader, f"{layer}.mlp")

    def parts(number: int, name: str) -> Sublayers:
        if config.get("layer_types")[number] == "linear_attention":
            return DeltaNet(config, loader, f"{name}.linear_attn"), mlp(name)
        return SparseAttention(config, loader, f"{name}.self_attn", spec), mlp(name)

    name = "model.language_model" if loader.has("model.language_model.embed_tokens") else "model"
    last = HyperConnection(config, loader, f"{name}.hyper_connection_mixer", writes=False)
    head = None
    if loader.policy.mtp and loader.has("mtp.fc_hidden"):
        shifted = replace(spec, first_position=mtp.FIRST_POSITION)
        attention = SparseAttention(config, loader, f"{mtp.LAYER}.self_attn", shifted)
        head = StreamMtpHead(config, loader, (attention, mlp(mtp.LAYER)))
    model = Decoder(config, loader, parts, name=name, block=StreamBlock, norm=last, mtp=head)
    model.prelude, model.context = last.spread, min(model.context, LONGEST_CONTEXT)
    loader.ignore(r"(model\.)?visual\..*")
    return model


class StreamBlock:
    def __init__(self, config: Config, loader: Loader, name: str, parts: Sublayers) -> None:
        self.mixer, self.feed_forward = parts
        self.experts = parts[1] if isinstance(parts[1], Experts) else None
        self.before_mixer = HyperConnection(config, loader, f"{name}.attn_hyper_connection")
        self.before_feed_forward = HyperConnection(config, loader, f"{name}.mlp_hyper_connection")
        counted = int(name.rpartition(".")[2]) + 1
        has_ngrams = name != mtp.LAYER and counted in config.get("ple_layer_ids", ())
        self.ngrams = NgramLayer(config, loader, f"{name}.ple") if has_ngrams else None
        self.stateful: list[Stateful] = [self.mixer, *filter(None, [self.ngrams])]

    def __call__(
        self,
        step: Step,
        residual: Tensor,
        update: ResidualUpdate | None,
        angles: Angles,
        tap: Operand | None = None,
    ) -> ResidualUpdate:
        if self.ngrams:
            self.ngrams(step, residual, update)
            update = None
        x, gates = self.before_mixer.read(step, residual, update, self.mixer.readers)
        update = ResidualUpdate(step.summed(self.mixer(step, x, angles)), gain=gates)
        x, gates = self.before_feed_forward.read(step, residual, update, self.feed_forward.readers)
        return ResidualUpdate(step.summed(self.feed_forward(step, x)), gain=gates)


class StreamMtpHead:
    """Its state, and what it takes of the model's, is the streams before their last mix."""

    def __init__(self, config: Config, loader: Loader, parts: Sublayers) -> None:
        self.embedding_norm = RMSNorm(config, loader, "mtp.pre_fc_norm_embedding")
        self.hidden_norm = GroupedNorm(config, loader, "mtp.pre_fc_norm_hidden")
        self.width = self.hidden_norm.width
        self.fc_embedding, self.fc_hidden = (
            Linear(loader, LinearSpec(f"mtp.fc_{x}", config.hidden, config.hidden))
            for x in ("embedding", "hidden")
        )
        self.layer = StreamBlock(config, loader, mtp.LAYER, parts)
        self.last = HyperConnection(config, loader, "mtp.hyper_connection_mixer", writes=False)

    def source(self, step: Step, hidden: Tensor) -> Tensor:
        return step.workspace.take(STREAMS, step.rows, self.width)

    def __call__(
        self, step: Step, embedded: Tensor, hidden: Tensor, angles: Angles, out: Operand | None
    ) -> Operand:
        update = ResidualUpdate(
            self.fc_embedding(step, self.embedding_norm(step, embedded, None), "update")
        )
        each = self.hidden_norm(step, hidden, None).reshaped(embedded.shape[1])
        streams = self.fc_hidden(step, each, STREAMS).view(-1, self.width)
        self.last.norm(step, streams, self.layer(step, streams, update, angles))  # for the sum
        if out:
            step.run(ops.Gather(x=streams, out=out))
        return out or Operand(streams)

    def output(self, step: Step, state: Operand) -> Operand:
        return self.last(step, state.values, None)
