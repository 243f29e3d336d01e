"""HunyuanOCR's vision tower, and how its images lie in a prompt."""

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
from xrun.models.vision.tower import Dense, Heartbeat, LayerNorm, Tower, TowerLayer
from xrun.quant.loader import Loader

# Here and below, the published checkpoints' name comes first, and then transformers' own.
NAMES = ("vit", "model.vision_tower", "model.vit")


class HunyuanLayout(ImageLayout):
    """A begin token, rows that each end in a newline token, and an end token."""

    def tokens(self, grid: Grid) -> int:
        return grid[0] // self.merge * (grid[1] // self.merge + 1) + 2

    def positions(self, length: int, images: Sequence[tuple[int, Grid]]) -> NDArray[np.int32]:
        positions = self.counting(length)
        for number, (start, grid) in enumerate(images):
            inner = positions[start + 1 : start + self.tokens(grid) - 1]
            inner[:, -2], inner[:, -3] = np.divmod(np.arange(len(inner)), grid[1] // self.merge + 1)
            inner[:, -1] = number
        return positions

    def processor(self, settings: dict[str, Any]) -> Any:
        from PIL.Image import Resampling
        from transformers.models.hunyuan_vl import image_processing_pil_hunyuan_vl as pil

        # Tencent's file names Lanczos, but its code resizes bicubically.
        settings = settings | {"resample": Resampling.BICUBIC}
        return pil.HunYuanVLImageProcessorPil(**settings)


class HunyuanTower(Tower):
    def __init__(self, config: Config, loader: Loader, layout: ImageLayout, name: str) -> None:
        super().__init__(config, loader, layout)
        own, width, patch, merge = config.of_tower(), self.width, layout.patch, layout.merge
        self.epsilon = own.number("rms_norm_eps")
        self.by_factor = loader.policy.xdrope_layout == "tencent"
        if (mode := own.get("interpolate_mode")) != "bilinear":
            raise config.unsupported(f"{mode!r} resizing of its vision tower's positions")

        dense, embeddings = partial(Dense, loader), f"{name}.embeddings"
        shape = (width, own.size("num_channels"), patch, patch)
        self.patch_embedding = dense(f"{embeddings}.patch_embedding", *shape)
        side = own.size("max_image_size") // patch
        table = loader.plain(f"{embeddings}.position_embedding", (1 + side**2, width))
        self.table = table[1:].view(side, side, width)  # Row 0 was a class token's.
        self.layers = [self._layer(loader, f"{name}.layers.{x}") for x in range(self.depth)]

        merger = loader.pick(f"{name}.", "perceive.mlp", "patch_merger.mlp").removesuffix("mlp")
        inner = 4 * width
        self.join = dense(
            loader.pick(merger, "proj.0", "proj_conv"), 2 * width, width, merge, merge
        )
        self.widen = dense(loader.pick(merger, "proj.2", "proj_out"), inner, 2 * width, 1, 1)
        self.project = dense(f"{merger}mlp", self.hidden, inner)

        def vector(name: str, size: int) -> Tensor:
            return loader.vector(merger + name, size)[:size]

        self.before_rms = vector("before_rms.weight", width)
        self.after_rms = vector("after_rms.weight", self.hidden)
        self.newline = vector("image_newline", inner)
        self.begin, self.end = (vector(f"image_{x}", self.hidden) for x in ("begin", "end"))
        loader.tensors.skip(f"{merger}image_sep")  # No reference uses it.

    def learned_positions(self, grid: Grid) -> Tensor:
        if self.by_factor:
            factors = [(size + 0.1) / len(self.table) for size in grid]
            return self.resized_table(scale_factor=factors).flatten(0, 1)
        return self.resized_table(size=grid).flatten(0, 1)

    def merged(self, x: Tensor, grid: Grid, heartbeat: Heartbeat) -> Tensor:
        tokens = self.each_square(self.in_squares(x.unflatten(0, grid)), self._merge, heartbeat)
        rows = tokens.unflatten(0, (grid[0] // self.layout.merge, -1))
        newlines = self._last_norm(self.project(self.newline)).expand(len(rows), 1, -1)
        begin, end = (self._last_norm(each)[None] for each in (self.begin, self.end))
        return torch.cat([begin, torch.cat([rows, newlines], 1).flatten(0, 1), end])

    def _merge(self, squares: Tensor) -> Tensor:
        normed = F.rms_norm(squares, (self.width,), self.before_rms, self.epsilon)
        joined = self.activation(self.join(normed.transpose(1, 2).flatten(1)))
        return self._last_norm(self.project(self.widen(joined)))

    def _last_norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), (self.hidden,), self.after_rms, self.epsilon)

    def _layer(self, loader: Loader, name: str) -> TowerLayer:
        width, inner, pick = self.width, self.inner, partial(loader.pick, f"{name}.")
        norm = partial(LayerNorm, loader, width=width, epsilon=self.epsilon)
        *qkv, out = (Dense(loader, f"{name}.self_attn.{x}_proj", width, width) for x in "qkvo")
        return TowerLayer(
            attention_norm=norm(pick("input_layernorm", "layer_norm1")),
            qkv=qkv,
            out=out,
            mlp_norm=norm(pick("post_attention_layernorm", "layer_norm2")),
            up=Dense(loader, pick("mlp.dense_h_to_4h", "mlp.fc1"), inner, width),
            down=Dense(loader, pick("mlp.dense_4h_to_h", "mlp.fc2"), width, inner),
        )


def find_tower(loader: Loader) -> str | None:
    return next((x for x in NAMES if loader.has(f"{x}.embeddings.patch_embedding")), None)


def image_layout(config: Config, axes: int) -> ImageLayout:
    own = config.of_tower()
    return HunyuanLayout(
        token_id=config.whole["image_token_id"],
        patch=own.size("patch_size"),
        merge=own.size("spatial_merge_size"),
        values=own.size("num_channels") * own.size("patch_size") ** 2,
        axes=axes,
    )
