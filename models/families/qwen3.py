"""Qwen3 and its mixtures of experts: each head of q and k is normed before rotary."""

from typing import Any

from xrun.checkpoint.gguf.mapping import GgufMapping
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import QK_NORMS, AttentionSpec
from xrun.models.layers.basic import MLP
from xrun.models.layers.block import FeedForward
from xrun.models.layers.moe import Experts
from xrun.quant.loader import Loader


class Qwen3MoeGguf(GgufMapping):
    layer_modules = GgufMapping.layer_modules | {
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }
    has_shared_expert = False

    def feed_forward_config(self) -> dict[str, Any]:
        config = super().feed_forward_config() if self.dense_layers else {}
        experts = self.experts_config("num_experts")
        config["num_experts_per_tok"] = experts["num_experts_per_tok"]
        if self.has_shared_expert:
            width = self.metadata.size(".expert_shared_feed_forward_length")
            config["shared_expert_intermediate_size"] = width
        return config | {
            "num_experts": experts["num_experts"],
            "moe_intermediate_size": self.metadata.size(".expert_feed_forward_length"),
            "mlp_only_layers": self.dense_layers,
            "norm_topk_prob": True,  # GGUF has no such key, and llama.cpp always normalizes.
        }


class Qwen3Decoder(Decoder):
    attention = AttentionSpec(qk_norms=QK_NORMS)
    sliding_windows = True
    score_head = ("score",)


class Qwen3MoeDecoder(Qwen3Decoder):
    gguf = Qwen3MoeGguf

    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        return mlp_or_experts(self.config, loader, number, f"{name}.mlp")


def mlp_or_experts(
    config: Config, loader: Loader, number: int, name: str, **options: Any
) -> FeedForward:
    is_dense = number in config.get("mlp_only_layers", [])
    if (number + 1) % config.size("decoder_sparse_step") or is_dense:
        return MLP(config, loader, name)
    normalize = config.get("norm_topk_prob", False)
    return Experts(config, loader, name, normalize=normalize, **options)
