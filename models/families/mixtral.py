"""Mixtral: Mistral's attention, with experts in place of each MLP."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import Attention, AttentionSpec
from xrun.models.layers.basic import PROJECTIONS
from xrun.models.layers.moe import Experts
from xrun.models.layers.rope import Rope
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    spec = AttentionSpec(rope=Rope(config, loader))

    def parts(number: int, name: str) -> tuple[Attention, Experts]:
        attention = Attention(config, loader, f"{name}.self_attn", spec, config.window_of(number))
        # The releases' names, or those that transformers has in memory.
        moe = loader.pick(f"{name}.", "block_sparse_moe.gate", "mlp.gate").removesuffix(".gate")
        projections = ("w1", "w3", "w2") if loader.has(f"{moe}.experts.0.w1") else PROJECTIONS
        return attention, Experts(
            config, loader, moe, width_key="intermediate_size", projections=projections
        )

    return Decoder(config, loader, parts)
