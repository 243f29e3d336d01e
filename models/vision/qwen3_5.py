"""Qwen3.5's vision tower, and how its images lie in a prompt."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from xrun.models.config import Config
from xrun.models.vision.image_layout import Grid, ImageLayout
from xrun.models.vision.tower import Dense, Heartbeat, LayerNorm, Tower, TowerLayer, Turn
from xrun.quant.loader import Loader

_EPSILON = 1e-6


class QwenLayout(ImageLayout):
    """The axes are time, row and column. An image moves positions on by its longer side."""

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

        # The class's own defaults are those of Qwen2-VL, which normalises differently.
        defaults: dict[str, Any] = {
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"shortest_edge": 256**2, "longest_edge": 4096**2},
            "temporal_patch_size": self.values // (3 * self.patch**2),
        }
        return pil.Qwen2VLImageProcessorPil(**defaults | settings)


class QwenTower(Tower):
    """Its pixels come with the patches of each square side by side."""

    def __init__(self, config: Config, loader: Loader, layout: ImageLayout, name: str) -> None:
        super().__init__(config, loader, layout)
        own, width = config.of_tower(), self.width
        if own.get("deepstack_visual_indexes"):
            raise config.unsupported("DeepStack in its vision tower")
        if width // self.heads % 4:
            raise config.invalid("its tower's head size is no multiple of 4")
        self.base = own.get("rope_parameters")["rope_theta"]

        dense = partial(Dense, loader)
        norm = partial(LayerNorm, loader, width=width, epsilon=_EPSILON)
        shape = (own.size("in_channels"), own.size("temporal_patch_size"), *[layout.patch] * 2)
        self.patch_embedding = dense(f"{name}.patch_embed.proj", width, *shape)
        table = loader.plain(f"{name}.pos_embed", (own.size("num_position_embeddings"), width))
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
        """A patch's row turns one half of the pairs of channels, and its column the other."""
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


def find_tower(loader: Loader) -> str | None:
    return next((x for x in ("model.visual", "visual") if loader.has(f"{x}.pos_embed")), None)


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


def interleaved_axes(config: Config) -> list[int]:
    """Frequencies go to the axes in turn, and to time once an axis has had its share."""
    parameters = config.get("rope_parameters")
    shares = parameters.get("mrope_section", [11, 11, 10])
    if not isinstance(shares, list) or list(map(type, shares)) != [int] * 3:
        raise config.invalid(f"mrope_section is {shares!r}, and must be three whole numbers")
    count = int(config.head_size * parameters.get("partial_rotary_factor", 1)) // 2
    return [x % 3 if x // 3 < shares[x % 3] else 0 for x in range(count)] * 2
