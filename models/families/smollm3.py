"""SmolLM3: Llama's design, with no rotary in some layers."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    rope, turns = Rope(config, loader), config.get("no_rope_layers")  # 1 means that it has rotary.
    if not isinstance(turns, list) or len(turns) < config.layers:
        raise config.invalid(
            f"no_rope_layers must have an entry for each of {config.layers} layers"
        )

    def parts(number: int, name: str) -> tuple[Attention, MLP]:
        spec = AttentionSpec(rope=rope if turns[number] else None, qkv_bias=bias, out_bias=bias)
        attention = Attention(config, loader, f"{name}.self_attn", spec, config.window_of(number))
        return attention, MLP(config, loader, f"{name}.mlp", bias=mlp_bias)

    return Decoder(config, loader, parts)
