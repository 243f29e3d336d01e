"""Qwen4's layers, with experts and a gated shared one in place of each MLP."""

from functools import partial

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.families import qwen4
from xrun.models.layers.moe import Experts
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    normalize = config.get("norm_topk_prob", True)
    return qwen4.build(
        config, loader, partial(Experts, config, loader, normalize=normalize, shared=True)
    )
