"""Qwen3.5, Qwen3.8 and Qwen3-Next: Gated DeltaNet and gated attention layers, and an MTP head."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from xrun.checkpoint.gguf.config import MOST_HEADS
from xrun.checkpoint.gguf.mapping import GgufMapping, NamedViews, View
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.drafters import mtp
from xrun.models.families.qwen3 import Qwen3MoeGguf, mlp_or_experts
from xrun.models.layers.attention import QK_NORMS, Attention, AttentionSpec
from xrun.models.layers.block import FeedForward, Mixer
from xrun.models.layers.deltanet import DeltaNet
from xrun.models.layers.moe import Experts
from xrun.models.vision.image_layout import Grid, ImageLayout
from xrun.models.vision.tower import Dense, Heartbeat, LayerNorm, Tower, TowerLayer, Turn
from xrun.quant.loader import Loader

_DELTANET_TENSORS = {
    "attn_qkv.weight": "in_proj_qkv.weight",
    "attn_gate.weight": "in_proj_z.weight",
    "ssm_beta.weight": "in_proj_b.weight",
    "ssm_alpha.weight": "in_proj_a.weight",
    "ssm_conv1d.weight": "conv1d.weight",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm.weight": "norm.weight",
    "ssm_out.weight": "out_proj.weight",
}


class Qwen35Gguf(GgufMapping):
    model_type_suffix = "_text"
    norm_offset = 1
    partial_rotary = True
    gated_attention = True
    # GGUF orders DeltaNet's value heads as the first of every key head, then the second, and so on.
    tiles_value_heads = True

    def family_config(self) -> dict[str, Any]:
        metadata, size = self.metadata, self.metadata.size
        usual = self.all_but_every(size(".full_attention_interval", 4))
        recurrent = metadata.each(".attention.recurrent_layers", bool, size(".block_count"), usual)
        self._recurrent = {number for number in range(self.layers) if recurrent[number]}
        keys, heads = size(".ssm.group_count"), size(".ssm.time_step_rank", most=MOST_HEADS)
        if heads % keys:
            raise metadata.invalid(f"{heads} value heads cannot share {keys} key heads")
        key_size, value_size = size(".ssm.state_size"), size(".ssm.inner_size") // heads
        self._sizes = keys, heads, key_size, value_size
        kinds = ["linear_attention" if each else "full_attention" for each in recurrent]
        return {
            "layer_types": kinds[: self.layers],
            "linear_conv_kernel_dim": size(".ssm.conv_kernel"),
            "linear_num_key_heads": keys,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": value_size,
        }

    def has_norm_offset(self, module: str) -> bool:
        return super().has_norm_offset(module) and not module.endswith("ssm_norm")

    def layer_views(self, number: int, name: str, view: View) -> NamedViews:
        if name == "ffn_gate_inp_shexp.weight" and len(view.info.shape) == 1:
            view = view.then(lambda vector: vector[None], (1, *view.info.shape))
        if number in self._recurrent and name.startswith(("ssm_", "attn_qkv", "attn_gate")):
            for part, rows in self._unfused(name, view):
                own_name = self.look_up(_DELTANET_TENSORS, part, view)
                yield f"linear_attn.{own_name}", self._restored(part, rows)
        else:
            yield from super().layer_views(number, name, view)

    def _unfused(self, name: str, view: View) -> NamedViews:
        """Split the DeltaNet projections that some versions of the GGUF converter fuse."""
        keys, heads, key_size, value_size = self._sizes
        each, values = heads // keys, heads * value_size
        qkv = 2 * keys * key_size + values
        if name == "attn_qkv_gate.weight":
            yield from self.split(view, {"attn_qkv.weight": qkv, "attn_gate.weight": values})
        elif name == "ssm_beta_alpha.weight":
            yield from self.split(view, {"ssm_beta.weight": heads, "ssm_alpha.weight": heads})
        # The rows of ssm_ba.weight and of ssm_in.weight are grouped by key head.
        elif name == "ssm_ba.weight":
            self.expect(view, view.info.shape[0] == 2 * heads)
            yield "ssm_beta.weight", view.gathered(keys, each)
            yield "ssm_alpha.weight", view.gathered(keys, each, skip=each)
        elif name == "ssm_in.weight":
            self.expect(view, view.info.shape[0] == qkv + values)
            yield "attn_qkv.weight", view.gathered(keys, key_size, key_size, each * value_size)
            yield "attn_gate.weight", view.gathered(keys, each * value_size, skip=qkv // keys)
        else:
            yield name, view

    def _restored(self, name: str, view: View) -> View:
        """Undo the GGUF converter's reordering and transforms of one DeltaNet tensor."""
        keys, heads, key_size, value_size = self._sizes
        values, shape = heads * value_size, view.info.shape
        if self.tiles_value_heads and heads > keys and name != "ssm_norm.weight":
            if name == "ssm_out.weight":
                self.expect(view, shape[1:] == (values,))
                return view.swapped_columns(heads // keys, keys)
            qk = 2 * keys * key_size if name in ("attn_qkv.weight", "ssm_conv1d.weight") else 0
            self.expect(
                view, shape[0] == (qk + values if qk or name == "attn_gate.weight" else heads)
            )
            view = view.swapped(1, heads // keys, keys, qk)
        if name == "ssm_conv1d.weight":
            return view.floats().then(lambda x: x[:, None], (shape[0], 1, *shape[1:]))
        if name == "ssm_a":  # GGUF stores -exp(A_log) in place of A_log.
            return view.then(lambda x: self.checked(-x, x <= 0, view.source).log())
        return view


class Qwen35MoeGguf(Qwen35Gguf, Qwen3MoeGguf):
    has_shared_expert = True


class Qwen3NextGguf(Qwen35MoeGguf):
    model_type_suffix = ""
    tiles_value_heads = False


class QwenLayout(ImageLayout):
    """Qwen's M-RoPE positions (time, row, column). An image advances them by its longer side,
    measured in tokens."""

    def tokens(self, grid: Grid) -> int:
        return grid[0] * grid[1] // self.merge**2

    def positions(self, length: int, images: Sequence[tuple[int, Grid]]) -> NDArray[np.int32]:
        positions = self.counting(length)
        for start, grid in images:
            count, first = self.tokens(grid), positions[start, 0]
            rows, columns = np.divmod(np.arange(count), grid[1] // self.merge)
            positions[start : start + count] = first + np.stack([0 * rows, rows, columns], 1)
            positions[start + count :] -= count - max(grid) // self.merge
        return positions

    def processor(self, settings: dict[str, Any]) -> Any:
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as pil

        # The image processor's own defaults are Qwen2-VL's, which normalises pixels differently.
        defaults: dict[str, Any] = {
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
            "temporal_patch_size": self.values // (3 * self.patch**2),
        }
        return pil.Qwen2VLImageProcessorPil(**defaults | settings)


class QwenTower(Tower):
    """Qwen3.5's vision tower. Patches that merge into one token are adjacent in its input."""

    marker = "pos_embed"

    @staticmethod
    def image_layout(config: Config) -> ImageLayout:
        own = config.of_tower()
        patch = own.size("patch_size")
        return QwenLayout(
            token_id=config.whole["image_token_id"],
            patch=patch,
            merge=own.size("spatial_merge_size"),
            values=own.size("in_channels") * own.size("temporal_patch_size") * patch**2,
            axes=3,
        )

    def _build(self, config: Config, loader: Loader, name: str) -> None:
        width, layout = self.width, self.layout
        if config.get("deepstack_visual_indexes"):
            raise config.unsupported("DeepStack in its vision tower")
        if width // self.heads % 4:
            raise config.invalid("its tower's head size is no multiple of 4")
        self.base = config.get("rope_parameters")["rope_theta"]

        dense = partial(Dense, loader)
        norm = partial(LayerNorm, loader, width=width, epsilon=1e-6)
        frames, patch = config.size("temporal_patch_size"), layout.patch
        shape = (config.size("in_channels"), frames, patch, patch)
        self.patch_embedding = dense(f"{name}.patch_embed.proj", width, *shape)
        table = loader.plain(f"{name}.pos_embed", (config.size("num_position_embeddings"), width))
        side = math.isqrt(len(table))
        self.table = table[: side**2].view(side, side, width)
        self.layers = [
            TowerLayer(
                attention_norm=norm(f"{block}.norm1"),
                qkv=[dense(f"{block}.attn.qkv", 3 * width, width)],
                out=dense(f"{block}.attn.proj", width, width),
                mlp_norm=norm(f"{block}.norm2"),
                up=dense(f"{block}.mlp.linear_fc1", self.inner, width),
                down=dense(f"{block}.mlp.linear_fc2", width, self.inner),
            )
            for block in (f"{name}.blocks.{number}" for number in range(self.depth))
        ]
        joined = width * layout.merge**2
        self.norm = norm(f"{name}.merger.norm")
        self.join = dense(f"{name}.merger.linear_fc1", joined, joined)
        self.project = dense(f"{name}.merger.linear_fc2", self.hidden, joined)

    def learned_positions(self, grid: Grid) -> Tensor:
        return self.in_squares(self.resized_table(size=grid, align_corners=True))

    def rotary(self, grid: Grid) -> Turn:
        """2D rotary: a patch's row rotates half of the channel pairs, and its column the rest."""
        counting = partial(torch.arange, dtype=torch.float32, device=self.table.device)
        places = torch.meshgrid(counting(grid[0]), counting(grid[1]), indexing="ij")
        count = self.width // self.heads // 4
        frequencies = 1.0 / self.base ** (counting(count) / count)
        angles = (self.in_squares(torch.stack(places, 2))[..., None] * frequencies).flatten(1)
        cosines, sines = angles.cos()[:, None], angles.sin()[:, None]

        def turn(x: Tensor, rows: slice) -> Tensor:
            (low, high), cosine, sine = x.float().chunk(2, 2), cosines[rows], sines[rows]
            return torch.cat([low * cosine - high * sine, high * cosine + low * sine], 2)

        return turn

    def merged(self, x: Tensor, grid: Grid, heartbeat: Heartbeat) -> Tensor:
        return self.each_square(x, self._merge, heartbeat)

    def _merge(self, squares: Tensor) -> Tensor:
        return self.project(F.gelu(self.join(self.norm(squares).flatten(1))))


class Qwen35Decoder(Decoder):
    gguf = Qwen35Gguf
    attention = AttentionSpec(qk_norms=QK_NORMS, gated=True)
    norm_offset = 1
    partial_rotary = True
    tower_class = QwenTower
    tower_prefixes = ("model.visual", "visual")

    def make_mixer(self, loader: Loader, number: int, name: str) -> Mixer:
        kind = self.config.get("layer_types")[number]
        if kind == "linear_attention":
            return DeltaNet(self.config, loader, f"{name}.linear_attn")
        if kind != "full_attention":
            raise self.config.unsupported(f"{kind!r} layers")
        return super().make_mixer(loader, number, name)

    def make_mtp(self, loader: Loader) -> mtp.MtpNetwork | None:
        if not loader.has("mtp.fc"):
            return None
        config, rope = self.config, self.shared_rope(loader, self.config)
        spec = replace(self.attention, first_position=mtp.FIRST_POSITION)
        attention = Attention(config, loader, f"{mtp.LAYER}.self_attn", spec, rope)
        return mtp.MtpHead(
            config, loader, (attention, self.make_feed_forward(loader, 0, mtp.LAYER))
        )

    def rotary_axes(self, loader: Loader) -> Sequence[int]:
        """Each channel's M-RoPE axis. Frequencies cycle time, row, column; the last use time."""
        parameters = self.config.get("rope_parameters")
        shares = parameters.get("mrope_section", [11, 11, 10])
        if not isinstance(shares, list) or list(map(type, shares)) != [int] * 3:
            raise self.config.invalid(
                f"mrope_section is {shares!r}, and must be three whole numbers"
            )
        count = int(self.config.head_size * parameters.get("partial_rotary_factor", 1)) // 2
        return [x % 3 if x // 3 < shares[x % 3] else 0 for x in range(count)] * 2


class Qwen35MoeDecoder(Qwen35Decoder):
    gguf = Qwen35MoeGguf

    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        return Experts(self.config, loader, f"{name}.mlp", shared="gated")


class Qwen3NextDecoder(Qwen35Decoder):
    gguf = Qwen3NextGguf

    def make_feed_forward(self, loader: Loader, number: int, name: str) -> FeedForward:
        return mlp_or_experts(self.config, loader, number, f"{name}.mlp", shared="gated")
