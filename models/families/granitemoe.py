"""Granite's layers, with experts in place of each MLP."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.families import granite
from xrun.models.layers.moe import Experts
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    def experts(layer: str) -> Experts:
        name = f"{layer}.block_sparse_moe"
        return Experts(
            config,
            loader,
            name,
            count_key="num_local_experts",
            width_key="intermediate_size",
            router="router" if loader.has(f"{name}.router") else "router.layer",
        )

    return granite.build(config, loader, experts)
