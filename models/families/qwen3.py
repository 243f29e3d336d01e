"""Qwen3: each head of q and k is normed before rotary."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import QK_NORMS, Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    bias = config.get("attention_bias", False)
    spec = AttentionSpec(rope=Rope(config, loader), qkv_bias=bias, out_bias=bias, qk_norms=QK_NORMS)

    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        attention = Attention(config, loader, f"{name}.self_attn", spec, config.window_of(number))
        return attention, MLP(config, loader, f"{name}.mlp")

    return Decoder(config, loader, parts)
