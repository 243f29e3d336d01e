"""Qwen4: Qwen3.5's layers with hyper-connections, sparse attention and n-gram embeddings."""

from dataclasses import replace

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.ops.indexer import LONGEST_CONTEXT
from xrun.models.cache import Stateful
from xrun.models.config import Config
from xrun.models.decoder import Decoder, FinalNorm
from xrun.models.drafters import mtp
from xrun.models.layers.attention import QK_NORMS, AttentionSpec
from xrun.models.layers.basic import Linear, ResidualUpdate, RMSNorm
from xrun.models.layers.block import FeedForward, Mixer, Sublayers
from xrun.models.layers.deltanet import DeltaNet
from xrun.models.layers.hyper_connections import STREAMS, GroupedNorm, HyperConnection
from xrun.models.layers.moe import Experts
from xrun.models.layers.ngram_embedding import NgramLayer
from xrun.models.layers.rope import Angles
from xrun.models.layers.sparse_attention import SparseAttention
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec


class StreamBlock:
    """A block whose residual is several streams."""

    def __init__(self, config: Config, loader: Loader, name: str, parts: Sublayers) -> None:
        self.mixer, self.feed_forward = parts
        self.experts = parts[1] if isinstance(parts[1], Experts) else None
        self.before_mixer = HyperConnection(config, loader, f"{name}.attn_hyper_connection")
        self.before_feed_forward = HyperConnection(config, loader, f"{name}.mlp_hyper_connection")
        self.stateful: list[Stateful] = [self.mixer]
        self.ngrams = None
        number = int(name.rpartition(".")[2])
        if name != mtp.LAYER and number + 1 in config.get("ple_layer_ids", ()):
            self.ngrams = NgramLayer(config, loader, f"{name}.ple")
            self.stateful.append(self.ngrams)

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
    """An MTP head that takes and returns all the residual streams, before their final mix."""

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
        normed = self.embedding_norm(step, embedded, None)
        update = ResidualUpdate(self.fc_embedding(step, normed, "update"))
        each = self.hidden_norm(step, hidden, None).reshaped(embedded.shape[1])
        streams = self.fc_hidden(step, each, STREAMS).view(-1, self.width)
        update = self.layer(step, streams, update, angles)
        self.last.norm(step, streams, update)  # Only the norm's residual addition is needed.
        if out:
            step.run(ops.Gather(x=streams, out=out))
        return out or Operand(streams)

    def output(self, step: Step, state: Operand) -> Operand:
        return self.last(step, state.values, None)


class Qwen4Decoder(Decoder):
    attention = AttentionSpec(qk_norms=QK_NORMS, gated=True)
    block = StreamBlock
    norm_offset = 1
    partial_rotary = True
    tower_prefixes = ("model.visual", "visual")

    def __init__(self, config: Config, loader: Loader) -> None:
        super().__init__(config, loader)
        self.context = min(self.context, LONGEST_CONTEXT)

    def make_mixer(self, loader: Loader, number: int, name: str) -> Mixer:
        if self.config.get("layer_types")[number] == "linear_attention":
            return DeltaNet(self.config, loader, f"{name}.linear_attn")
        return self._sparse_attention(loader, name, self.attention)

    def make_norm(self, loader: Loader) -> FinalNorm:
        name = f"{self.prefix}.hyper_connection_mixer"
        self._final_mix = HyperConnection(self.config, loader, name, writes=False)
        return self._final_mix

    def make_mtp(self, loader: Loader) -> mtp.MtpNetwork | None:
        if not loader.has("mtp.fc_hidden"):
            return None
        spec = replace(self.attention, first_position=mtp.FIRST_POSITION)
        attention = self._sparse_attention(loader, mtp.LAYER, spec)
        feed_forward = self.make_feed_forward(loader, 0, mtp.LAYER)
        return StreamMtpHead(self.config, loader, (attention, feed_forward))

    def first_residual(self, step: Step) -> Tensor:
        return self._final_mix.spread(step, self.embed(step))

    def _sparse_attention(self, loader: Loader, name: str, spec: AttentionSpec) -> Mixer:
        rope = self.shared_rope(loader, self.config)
        return SparseAttention(self.config, loader, f"{name}.self_attn", spec, rope)


class Qwen4MoeDecoder(Qwen4Decoder):
    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        normalize = self.config.get("norm_topk_prob", True)
        return Experts(self.config, loader, f"{name}.mlp", normalize=normalize, shared=True)
