"""Gemma 3: window layers with a rotary of their own, and a norm after each half of a block."""

from functools import partial
from typing import Any

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import QK_NORMS, Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.block import Block, Sublayers
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader

_TOWERS = "vision_tower|multi_modal_projector|audio_tower|embed_vision|embed_audio|vision_embedder"


def build(config: Config, loader: Loader) -> Decoder:
    config.norm_offset = 1
    if config.get("attn_logit_softcapping"):
        raise config.unsupported("capped attention scores")
    kinds = by_layer(config, loader, scale=config.multiplier("query_pre_attn_scalar") ** -0.5)

    def parts(number: int, name: str) -> Sublayers:
        (own, spec), window = kinds[number], config.window_of(number)
        attention = Attention(own, loader, f"{name}.self_attn", spec, window)
        return attention, MLP(config, loader, f"{name}.mlp")

    return Decoder(
        config, loader, parts, block=partial(Block, sandwich=True), **frame(config, loader)
    )


def by_layer(config: Config, loader: Loader, **more: Any) -> list[tuple[Config, AttentionSpec]]:
    """Layers of one type share their settings, and so their rotary."""
    if config.get("use_bidirectional_attention") in (True, "all"):
        raise config.unsupported("attention that is not causal")
    bias, types, kinds = config.get("attention_bias", False), config.get("layer_types"), {}
    for kind in dict.fromkeys(types):
        own = config.of_layer_type(kind)
        kinds[kind] = (
            own,
            AttentionSpec(
                rope=Rope(own, loader), qkv_bias=bias, out_bias=bias, qk_norms=QK_NORMS, **more
            ),
        )
    return [kinds[kind] for kind in types]


def frame(config: Config, loader: Loader) -> dict[str, Any]:
    """The settings of a Gemma's `Decoder`. Its towers stay on disk."""
    loader.ignore(rf"(model\.)?({_TOWERS})\..*")
    nested = ("model.language_model", "language_model.model")
    capped = config.get("final_logit_softcapping")
    return {
        "name": next((x for x in nested if loader.has(f"{x}.embed_tokens")), "model"),
        "head_name": loader.pick("", "lm_head", "language_model.lm_head"),
        "embedding_gain": config.hidden**0.5,
        "logits_cap": config.multiplier("final_logit_softcapping") if capped else None,
    }
