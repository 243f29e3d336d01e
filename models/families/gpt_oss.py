"""gpt-oss: sinks in attention, a window in every other layer, and biased, clamped experts."""

from xrun.kernels.ops.activations import CLAMPED_LIMIT, CLAMPED_SLOPE
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.block import Sublayers
from xrun.models.layers.moe import Experts
from xrun.models.layers.rope import Rope
from xrun.quant.formats.fused import unfuse_alternating
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    for key, usual in (("swiglu_alpha", CLAMPED_SLOPE), ("swiglu_limit", CLAMPED_LIMIT)):
        if config.get(key, usual) != usual:
            raise config.unsupported(f"a {key} other than {usual}")
    config.activation, bias = "Clamped", config.get("attention_bias", True)
    spec = AttentionSpec(rope=Rope(config, loader), qkv_bias=bias, out_bias=bias, sinks=True)

    def parts(number: int, name: str) -> Sublayers:
        attention = Attention(config, loader, f"{name}.self_attn", spec, config.window_of(number))
        unfuse_alternating(loader.tensors, mlp := f"{name}.mlp", config.size("num_experts"))
        return attention, Experts(
            config, loader, mlp, width_key="intermediate_size", router="router", bias=True
        )

    return Decoder(config, loader, parts)
