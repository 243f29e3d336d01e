"""Qwen2 and Qwen2.5: q, k and v have biases."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    spec = AttentionSpec(rope=Rope(config, loader), qkv_bias=True)

    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        attention = Attention(config, loader, f"{name}.self_attn", spec, config.window_of(number))
        return attention, MLP(config, loader, f"{name}.mlp")

    return Decoder(config, loader, parts)
