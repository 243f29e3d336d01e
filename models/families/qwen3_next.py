"""Qwen3-Next and Qwen3-Coder-Next: Qwen3.5's layers and MTP head, with fused DeltaNet inputs."""

from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.families import qwen3_5
from xrun.models.layers.basic import MLP
from xrun.models.layers.block import FeedForward
from xrun.models.layers.moe import Experts
from xrun.quant.loader import Loader


def build(config: Config, loader: Loader) -> Decoder:
    dense, every = config.get("mlp_only_layers", []), config.size("decoder_sparse_step")
    normalize = config.get("norm_topk_prob", False)

    def feed_forward(number: int, name: str) -> FeedForward:
        if number in dense or (number + 1) % every:
            return MLP(config, loader, name)
        return Experts(config, loader, name, normalize=normalize, shared=True)

    return qwen3_5.build(config, loader, feed_forward, fused=True)
