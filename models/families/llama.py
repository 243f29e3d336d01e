"""Llama 2 and 3, SmolLM2, Mistral and Mixtral, which GGUF stores under one architecture."""

from typing import Any

from xrun.checkpoint.gguf.mapping import GgufMapping
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import AttentionSpec
from xrun.models.layers.basic import MLP, PROJECTIONS
from xrun.models.layers.block import FeedForward
from xrun.models.layers.moe import Experts
from xrun.quant.loader import Loader


class LlamaGguf(GgufMapping):
    interleaved_rotary = True

    def family_config(self) -> dict[str, Any]:
        window = self.metadata.size(".attention.sliding_window", 0) or None
        if len(self.dense_layers) < self.layers:
            return self.experts_config() | {"sliding_window": window, "model_type": "mixtral"}
        # Use Mistral's config for a sliding window, or for a hidden size that the head count does
        # not divide, since transformers' LlamaConfig supports neither.
        is_mistral = window or self.config["hidden_size"] % self.config["num_attention_heads"]
        return {"sliding_window": window, "model_type": "mistral" if is_mistral else "llama"}


class LlamaDecoder(Decoder):
    gguf: type[GgufMapping] = LlamaGguf

    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        return MLP(self.config, loader, f"{name}.mlp", bias=self.config.get("mlp_bias", False))


class MistralDecoder(Decoder):
    attention = AttentionSpec(qkv_bias=False, out_bias=False)
    sliding_windows = True


class MixtralDecoder(MistralDecoder):
    auto_round_mode = "by_file"  # auto-round cannot load and save this model.

    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        # Published checkpoints use block_sparse_moe and w1 to w3. transformers renames them.
        moe = loader.pick(f"{name}.", "block_sparse_moe.gate", "mlp.gate").removesuffix(".gate")
        projections = ("w1", "w3", "w2") if loader.has(f"{moe}.experts.0.w1") else PROJECTIONS
        return Experts(
            self.config, loader, moe, width_key="intermediate_size", projections=projections
        )
