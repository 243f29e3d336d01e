"""HunyuanOCR: q and k are normed after rotary, whose channels follow four position axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from xrun.checkpoint.gguf.mapping import GgufMapping
from xrun.models.config import Config
from xrun.models.decoder import Decoder
from xrun.models.layers.attention import AttentionSpec
from xrun.models.vision.image_layout import Grid, ImageLayout
from xrun.models.vision.tower import Dense, Heartbeat, LayerNorm, Tower, TowerLayer
from xrun.quant.loader import Loader


class HunyuanGguf(GgufMapping):
    layer_modules = GgufMapping.layer_modules | {
        "attn_q_norm": "self_attn.query_layernorm",
        "attn_k_norm": "self_attn.key_layernorm",
    }
    model_type_suffix = "_text"


class HunyuanLayout(ImageLayout):
    """HunyuanOCR's image tokens: a begin token, rows that each end in a newline, an end token."""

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

        # Tencent's preprocessor config names Lanczos, but its code resizes bicubically.
        settings = settings | {"resample": Resampling.BICUBIC}
        return pil.HunYuanVLImageProcessorPil(**settings)


class HunyuanTower(Tower):
    """HunyuanOCR's vision tower. Of two names for a module, Tencent's precedes transformers'."""

    marker = "embeddings.patch_embedding"

    @staticmethod
    def image_layout(config: Config) -> ImageLayout | None:
        own, axes = config.of_tower(), len(config.get("rope_parameters").get("mrope_section") or [])
        if axes < 3:
            return None
        return HunyuanLayout(
            token_id=config.whole["image_token_id"],
            patch=own.size("patch_size"),
            merge=own.size("spatial_merge_size"),
            values=own.size("num_channels") * own.size("patch_size") ** 2,
            axes=axes,
        )

    def _build(self, config: Config, loader: Loader, name: str) -> None:
        width, patch, merge = self.width, self.layout.patch, self.layout.merge
        self.epsilon = config.number("rms_norm_eps")
        self.resizes_by_factor = loader.policy.xdrope_layout == "tencent"
        mode = config.get("interpolate_mode")
        if mode != "bilinear":
            raise config.unsupported(f"{mode!r} resizing of its vision tower's positions")

        dense, embeddings = partial(Dense, loader), f"{name}.embeddings"
        shape = (width, config.size("num_channels"), patch, patch)
        self.patch_embedding = dense(f"{embeddings}.patch_embedding", *shape)
        side = config.size("max_image_size") // patch
        table = loader.plain(f"{embeddings}.position_embedding", (1 + side**2, width))
        # Skip row 0 of the position embeddings, which belongs to an unused class token.
        self.table = table[1:].view(side, side, width)
        self.layers = [self._layer(loader, f"{name}.layers.{x}") for x in range(self.depth)]

        merger = loader.pick(f"{name}.", "perceive.mlp", "patch_merger.mlp").removesuffix("mlp")
        inner = 4 * width
        join = loader.pick(merger, "proj.0", "proj_conv")
        self.join = dense(join, 2 * width, width, merge, merge)
        self.widen = dense(loader.pick(merger, "proj.2", "proj_out"), inner, 2 * width, 1, 1)
        self.project = dense(f"{merger}mlp", self.hidden, inner)

        def vector(name: str, size: int) -> Tensor:
            return loader.tensor(merger + name, (size,), torch.float32)

        self.before_rms = vector("before_rms.weight", width)
        self.after_rms = vector("after_rms.weight", self.hidden)
        self.newline = vector("image_newline", inner)
        self.begin, self.end = (vector(f"image_{x}", self.hidden) for x in ("begin", "end"))
        # Skip image_sep, which neither Tencent's code nor transformers uses.
        loader.tensors.skip(f"{merger}image_sep")

    def learned_positions(self, grid: Grid) -> Tensor:
        if self.resizes_by_factor:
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


class HunyuanOcrDecoder(Decoder):
    gguf = HunyuanGguf
    # transformers applies the q and k norms even if the config's use_qk_norm is false.
    attention = AttentionSpec(qk_norms=("query_layernorm", "key_layernorm"), norm_after=True)
    tower_class = HunyuanTower
    tower_prefixes = ("vit", "model.vision_tower", "model.vit")
    has_xdrope = True
    auto_round_mode = "by_file"  # auto-round cannot load and save this model.

    def __init__(self, config: Config, loader: Loader) -> None:
        # Hunyuan's "dynamic" rotary scaling with an `alpha` is default rotary with a larger base.
        parameters, size = config.get("rope_parameters"), config.head_size
        alpha = parameters.get("alpha")
        if parameters.get("rope_type") == "dynamic" and alpha:
            try:
                parameters["rope_theta"] *= float(alpha ** (size / (size - 2)))
            except (ArithmeticError, TypeError) as error:
                raise config.invalid(f"its rotary alpha is {alpha!r}") from error
            parameters["rope_type"] = "default"
        super().__init__(config, loader)

    def rotary_axes(self, loader: Loader) -> Sequence[int]:
        """Each rotary channel's position axis. Tencent's code divides each half of a head among the
        axes, and transformers divides the whole head."""
        sections = self.config.get("rope_parameters")["mrope_section"]
        half = [axis for axis, size in enumerate(sections) for _ in range(size)]
        return half * 2 if loader.policy.xdrope_layout == "tencent" else sorted(half * 2)
