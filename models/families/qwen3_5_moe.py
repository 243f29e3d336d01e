"""Qwen3.5's layers, with experts and a gated shared one in place of each MLP."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.families import qwen3_5
from xrun.models.layers.moe import Experts
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    return qwen3_5.build(config, loader, lambda _, name: Experts(config, loader, name, shared=True))
