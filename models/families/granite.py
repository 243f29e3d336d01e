"""Granite 3: Llama's design, with multipliers on embeddings, scores, updates and logits."""

from collections.abc import Callable

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.block import FeedForward, Sublayers
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(
    config: Config, loader: Loader, feed_forward: Callable[[str], FeedForward] | None = None
) -> Decoder:
    """`feed_forward` is given the layer's name."""
    bias, scale = config.get("attention_bias", False), config.multiplier("attention_multiplier")
    spec = AttentionSpec(rope=Rope(config, loader), scale=scale, qkv_bias=bias, out_bias=bias)

    def mlp(name: str) -> MLP:
        return MLP(config, loader, f"{name}.mlp", bias=config.get("mlp_bias", False))

    def parts(number: int, name: str) -> Sublayers:
        return Attention(config, loader, f"{name}.self_attn", spec), (feed_forward or mlp)(name)

    # The residual stream is held divided by the updates' multiplier, so they are added as they
    # are. Only norms read it, and they give the same once their epsilon is scaled alike.
    residual = config.multiplier("residual_multiplier")
    config.epsilon /= residual**2
    return Decoder(
        config,
        loader,
        parts,
        embedding_gain=config.multiplier("embedding_multiplier") / residual,
        logits_gain=1 / config.multiplier("logits_scaling"),
    )
