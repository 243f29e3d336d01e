"""Qwen3.5 and Qwen3.8: Gated DeltaNet layers between gated attention layers, and an MTP head."""

from collections.abc import Callable
from dataclasses import replace

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.drafters import mtp
from xrun.models.layers.attention import QK_NORMS, Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.block import FeedForward, Sublayers
from xrun.models.layers.deltanet import DeltaNet
from xrun.models.layers.rope import Rope
from xrun.models.vision.qwen3_5 import QwenTower, find_tower, image_layout, interleaved_axes
from xrun.quant.loader import Loader


def build(
    config: Config,
    loader: Loader,
    feed_forward: Callable[[int, str], FeedForward] | None = None,
    fused: bool = False,
) -> Decoder:
    """`feed_forward` is given the layer's number, and its own name. `fused` is DeltaNet's."""
    config.norm_offset = 1
    bias = config.get("attention_bias", False)
    tower = find_tower(loader) if config.has_tower else None
    axes = interleaved_axes(config) if tower and loader.policy.vision else ()
    rope = Rope(config, loader, partial=True, axis_of=axes)
    spec = AttentionSpec(rope=rope, qkv_bias=bias, out_bias=bias, qk_norms=QK_NORMS, gated=True)

    def mlp(number: int, layer: str) -> FeedForward:
        name = f"{layer}.mlp"
        return feed_forward(number, name) if feed_forward else MLP(config, loader, name)

    def parts(number: int, name: str) -> Sublayers:
        kind = config.get("layer_types")[number]
        if kind == "full_attention":
            return Attention(config, loader, f"{name}.self_attn", spec), mlp(number, name)
        if kind != "linear_attention":
            raise config.unsupported(f"{kind!r} layers")
        return DeltaNet(config, loader, f"{name}.linear_attn", fused), mlp(number, name)

    head = None
    if loader.policy.mtp and loader.has("mtp.fc"):
        shifted = replace(spec, first_position=mtp.FIRST_POSITION)
        attention = Attention(config, loader, f"{mtp.LAYER}.self_attn", shifted)
        head = mtp.MtpHead(config, loader, (attention, mlp(0, mtp.LAYER)))
    nested = "model.language_model"
    model = Decoder(
        config,
        loader,
        parts,
        name=nested if loader.has(f"{nested}.embed_tokens") else "model",
        mtp=head,
    )
    model.images = image_layout(config) if tower else None
    if tower and model.images and loader.loads_tower:
        model.tower = QwenTower(config, loader, model.images, tower)
    else:
        loader.ignore(r"(model\.)?visual\..*")
    return model
