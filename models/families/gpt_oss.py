"""gpt-oss: attention sinks, a sliding window in every other layer, and biased, clamped experts."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from xrun.checkpoint.gguf.mapping import GgufMapping
from xrun.kernels.ops.activations import CLAMPED_LIMIT, CLAMPED_SLOPE
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import AttentionSpec
from xrun.models.layers.block import FeedForward
from xrun.models.layers.moe import STACKED_PROJECTIONS, STACKS, Experts
from xrun.quant.formats.stored import Tensors
from xrun.quant.loader import Loader

# Maps a stacked expert tensor's suffix to (its name within one expert, its number of dimensions).
_STACK_SUFFIXES = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_blocks", 4),
    "_scales": ("weight_scales", 3),
    "_scale_inv": ("weight_scale_inv", 3),
}


class GptOssGguf(GgufMapping):
    layer_modules = GgufMapping.layer_modules | {"ffn_gate_inp": "mlp.router"}
    layer_parameters: ClassVar = {"attn_sinks.weight": "self_attn.sinks"}

    def family_config(self) -> dict[str, Any]:
        rotary = self.config["rope_parameters"]
        if "truncate" in rotary:  # Early gpt-oss GGUF files lack yarn_truncate, and need false.
            rotary["truncate"] = self.metadata.get(".rope.scaling.yarn_truncate", bool, False)
        return self.experts_config() | self.window_config(usual_period=2)


class GptOssDecoder(Decoder):
    gguf = GptOssGguf
    attention = AttentionSpec(sinks="sinks")
    sliding_windows = True

    def __init__(self, config: Config, loader: Loader) -> None:
        for key, usual in (("swiglu_alpha", CLAMPED_SLOPE), ("swiglu_limit", CLAMPED_LIMIT)):
            if config.get(key, usual) != usual:
                raise config.unsupported(f"a {key} other than {usual}")
        config.activation = "Clamped"
        super().__init__(config, loader)

    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        name = f"{name}.mlp"
        _unstack(loader.tensors, name, self.config.size("num_experts"))
        return Experts(
            self.config, loader, name, width_key="intermediate_size", router="router", bias=True
        )


def _unstack(tensors: Tensors, prefix: str, experts: int) -> None:
    """Alias gpt-oss's stacked tensors by expert. Gate and up alternate; floats are transposed."""
    for stack, projections in zip(STACKS, STACKED_PROJECTIONS, strict=True):
        # Refuse FP8 and INT8 expert stacks, since no metadata says whether they are transposed.
        if f"{prefix}.{stack}_scale" in tensors:
            raise tensors.unsupported("stacked FP8 or INT8 gpt-oss")
        for suffix, (own_name, axes) in _STACK_SUFFIXES.items():
            name = f"{prefix}.{stack}{suffix}"
            if name not in tensors:
                continue
            shape = tensors.info(name).shape
            if len(shape) != axes or shape[0] != experts:
                raise tensors.misshapen(name, f"which does not fit {experts} experts")
            for index, projection in enumerate(projections):
                # An FP8 block covers both gate and up rows, so the two projections share its scale.
                by_block = suffix == "_scale_inv"
                rows = slice(None) if by_block else slice(index, None, len(projections))
                view = partial(_rows, rows, by_block or not suffix)
                tensors.add_aliases(f"{prefix}.experts.*.{projection}.{own_name}", name, view)


def _rows(rows: slice, transposed: bool, stored: Tensor) -> Tensor:
    return (stored.T if transposed else stored)[rows]
