"""Qwen3: each head of q and k is normed before rotary."""

from xrun.models.attention import Attention
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers import MLP
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    bias = config.get("attention_bias", False)

    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        attention = Attention(
            config, loader, f"{name}.self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True
        )
        return attention, MLP(config, loader, f"{name}.mlp")

    return Decoder(config, loader, parts)
