"""Qwen2 and Qwen2.5: q, k and v have biases."""

from xrun.models.attention import Attention
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers import MLP
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        attention = Attention(config, loader, f"{name}.self_attn", qkv_bias=True)
        return attention, MLP(config, loader, f"{name}.mlp")

    return Decoder(config, loader, parts)
