"""Qwen3-Coder and the other Qwen3 mixtures of experts."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import QK_NORMS, Attention, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.block import Sublayers
from xrun.models.layers.moe import Experts
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    bias, normalize = config.get("attention_bias", False), config.get("norm_topk_prob", False)
    dense, every = config.get("mlp_only_layers", []), config.size("decoder_sparse_step")
    spec = AttentionSpec(rope=Rope(config, loader), qkv_bias=bias, out_bias=bias, qk_norms=QK_NORMS)

    def parts(number: int, name: str) -> Sublayers:
        attention = Attention(config, loader, f"{name}.self_attn", spec, config.window_of(number))
        if number in dense or (number + 1) % every:
            return attention, MLP(config, loader, f"{name}.mlp")
        return attention, Experts(config, loader, f"{name}.mlp", normalize=normalize)

    return Decoder(config, loader, parts)
