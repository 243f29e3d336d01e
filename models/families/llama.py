"""Llama 2, 3 and 3.1, and models of their design such as SmolLM2."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    spec = AttentionSpec(rope=Rope(config, loader), qkv_bias=bias, out_bias=bias)

    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        attention = Attention(config, loader, f"{name}.self_attn", spec)
        return attention, MLP(config, loader, f"{name}.mlp", bias=mlp_bias)

    return Decoder(config, loader, parts)
