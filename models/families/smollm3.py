"""SmolLM3: Llama's design, with no rotary embedding in some layers."""

from typing import Any

from xrun.checkpoint.gguf.mapping import GgufMapping
from xrun.models.families.llama import LlamaDecoder
from xrun.models.layers.attention import Attention
from xrun.models.layers.block import Mixer
from xrun.quant.loader import Loader


class SmolLM3Gguf(GgufMapping):
    interleaved_rotary = True

    def family_config(self) -> dict[str, Any]:
        blocks = self.metadata.size(".block_count")
        uses_rope = self.metadata.each(
            ".attention.rope_pattern", bool, blocks, self.all_but_every(4)
        )
        return {"no_rope_layers": list(map(int, uses_rope[: self.layers]))}


class SmolLM3Decoder(LlamaDecoder):
    gguf = SmolLM3Gguf

    def make_mixer(self, loader: Loader, number: int, name: str) -> Mixer:
        config = self.config
        uses_rope = config.get("no_rope_layers")  # Despite the name, 1 marks a layer with rotary.
        if not isinstance(uses_rope, list) or len(uses_rope) < config.layers:
            raise config.invalid(
                f"no_rope_layers must have an entry for each of {config.layers} layers"
            )
        rope = self.shared_rope(loader, config) if uses_rope[number] else None
        window = config.window_of(number)
        return Attention(config, loader, f"{name}.self_attn", self.attention, rope, window)
