"""The base class of vision towers, which are plain torch and run between steps, once an image.

To bound memory, only the residual stream, q, k and v exist for all patches at once. Everything
else is computed for a block of patches at a time.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.errors import XrunWarning, device_fault, first_line
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.ops.torch_attention import until_finite
from xrun.kernels.runtime.sycl_backend import OPENCL_ADVICE
from xrun.models.config import Config
from xrun.models.vision.image_layout import Grid, ImageLayout
from xrun.quant.loader import Loader

ROWS = 1024
SCORES = 2**26  # the most attention scores per call, which torch's unfused fallback allocates

Heartbeat = Callable[[], None]  # called after each block of patches, to restart the step's timeout
# Applies rotary to q or k [rows, heads, head size] of a slice of the patches.
Turn = Callable[[Tensor, slice], Tensor]

_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}


class Dense:
    """A linear module, or a convolution whose stride equals its kernel size, run as a matmul."""

    def __init__(self, loader: Loader, name: str, *shape: int) -> None:
        self.dtype = FLOATS[loader.policy.tower_dtype]
        self.weight = loader.plain(name, shape).flatten(1)
        self.bias = loader.tensor(f"{name}.bias", shape[:1], torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(*(each.to(self.dtype) for each in (x, self.weight, self.bias)))


class LayerNorm:
    def __init__(self, loader: Loader, name: str, width: int, epsilon: float) -> None:
        self.epsilon = epsilon
        self.weight = loader.tensor(f"{name}.weight", (width,), torch.float32)
        self.bias = loader.tensor(f"{name}.bias", (width,), torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class TowerLayer:
    attention_norm: LayerNorm
    qkv: Sequence[Dense]  # one fused projection, or separate ones for q, k and v
    out: Dense
    mlp_norm: LayerNorm
    up: Dense
    down: Dense


class Tower(ABC):
    marker: str  # a module whose presence shows that a checkpoint holds this tower
    patch_embedding: Dense
    table: Tensor  # learned position embeddings: [side, side, width]
    layers: list[TowerLayer]
    _fused = True  # whether to use torch's fused attention; turned off if that fails

    def __init__(self, config: Config, loader: Loader, layout: ImageLayout, name: str) -> None:
        own = config.of_tower()
        self.layout, self.hidden = layout, config.hidden
        self.width, self.inner = own.size("hidden_size"), own.size("intermediate_size")
        self.heads, self.depth = own.size("num_attention_heads"), own.size("num_hidden_layers")
        self.dtype = FLOATS[loader.policy.tower_dtype]
        if self.width % self.heads:
            raise config.invalid(f"its tower's width is no multiple of {self.heads} heads")
        activation = own.get("hidden_act")
        if activation not in _GELUS:
            raise config.unsupported(f"the activation {activation!r} in its vision tower")
        self.activation = partial(F.gelu, approximate=_GELUS[activation])
        self._build(own, loader, name)

    @classmethod
    def find(cls, loader: Loader, prefixes: Sequence[str]) -> str | None:
        return next((each for each in prefixes if loader.has(f"{each}.{cls.marker}")), None)

    @staticmethod
    @abstractmethod
    def image_layout(config: Config) -> ImageLayout | None:
        """The layout of image tokens, or None if the text config has no positions for images."""

    @abstractmethod
    def _build(self, config: Config, loader: Loader, name: str) -> None:
        """Declare the tower's weights, stored under `name`. `config` holds the tower's settings."""

    @abstractmethod
    def learned_positions(self, grid: Grid) -> Tensor:
        """The position embeddings, as new float32 [patches, width] in input patch order."""

    @abstractmethod
    def merged(self, x: Tensor, grid: Grid, heartbeat: Heartbeat) -> Tensor:
        """Merge the last layer's patches into embeddings for the text model."""

    def rotary(self, grid: Grid) -> Turn:
        return lambda x, rows: x

    def __call__(self, pixels: Tensor, grid: Grid, heartbeat: Heartbeat) -> Tensor:
        """Encode an image's host pixels [patches, values] as float32 [tokens, hidden]."""
        x, turn = self.learned_positions(grid), self.rotary(grid)
        for rows in blocks(len(x), ROWS, heartbeat):
            x[rows] += self.patch_embedding(pixels[rows].to(x.device))
        for layer in self.layers:
            self._run_layer(layer, x, turn, heartbeat)
        return self.merged(x, grid, heartbeat)

    def scratch_bytes(self, most_pixels: int, context: int, chunk: int) -> int:
        """An upper bound on torch's memory for one image, and for embeddings awaiting prefill."""
        merge = self.layout.merge
        squares = min(most_pixels // (self.layout.patch * merge) ** 2, context)
        patches = squares * merge**2
        tokens = min(self.layout.tokens((squares * merge, merge)), context)
        rows, merged = min(patches, ROWS), self.width * merge**2
        floats = (
            self.table.numel()
            + 2 * patches * self.width  # the residual stream, and a reordered copy of it
            + rows * (12 * self.width + 2 * self.inner + self.layout.values)
            # one weight matrix, converted to float32
            + merged * max(merged, self.inner, self.hidden)
            + 2 * min(self.heads * patches * rows, max(SCORES, self.heads * patches))
            + (2 * tokens + min(2 * tokens + chunk, context)) * self.hidden
        )
        return 4 * floats + 3 * patches * self.width * self.dtype.itemsize

    def resized_table(self, **how: object) -> Tensor:
        """The position embeddings, interpolated to [height, width, channels]."""
        table = self.table.float().permute(2, 0, 1)[None]
        resized: Tensor = F.interpolate(table, mode="bilinear", **how)  # type: ignore[arg-type]
        return resized[0].permute(1, 2, 0).contiguous()

    def in_squares(self, x: Tensor) -> Tensor:
        """[height, width, n] to [patches, n], with the patches of each merged token adjacent."""
        merge = self.layout.merge
        squares = x.view(len(x) // merge, merge, -1, merge, x.shape[2])
        return squares.transpose(1, 2).flatten(0, 3)

    def each_square(
        self, x: Tensor, merger: Callable[[Tensor], Tensor], heartbeat: Heartbeat
    ) -> Tensor:
        """Merge patches in batches. `merger` maps [tokens, patches each, width] to embeddings."""
        squares = x.unflatten(0, (-1, self.layout.merge**2))
        out = x.new_empty(len(squares), self.hidden)
        for rows in blocks(len(out), max(ROWS // squares.shape[1], 1), heartbeat):
            out[rows] = merger(squares[rows])
        return out

    def _run_layer(self, layer: TowerLayer, x: Tensor, turn: Turn, heartbeat: Heartbeat) -> None:
        patches = len(x)
        shape = (3, 1, self.heads, patches, self.width // self.heads)
        q, k, v = x.new_empty(shape, dtype=self.dtype)
        for rows in blocks(patches, ROWS, heartbeat):
            normed = layer.attention_norm(x[rows]).to(self.dtype)
            projected = torch.cat([module(normed) for module in layer.qkv], 1)
            new_q, new_k, new_v = projected.unflatten(1, (3, self.heads, -1)).unbind(1)
            for whole, part in ((q, turn(new_q, rows)), (k, turn(new_k, rows)), (v, new_v)):
                whole[0, :, rows] = part.transpose(0, 1)
        # To save memory, each block of patches overwrites its queries with its attention output.
        for rows in blocks(patches, min(max(SCORES // (self.heads * patches), 1), ROWS), heartbeat):
            q[:, :, rows] = self._attend(q[:, :, rows], k, v)
        for rows in blocks(patches, ROWS, heartbeat):
            x[rows] += layer.out(q[0, :, rows].transpose(0, 1).flatten(1))
            x[rows] += layer.down(self.activation(layer.up(layer.mlp_norm(x[rows]))))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._fused:
            try:
                return until_finite(partial(F.scaled_dot_product_attention, q, k, v))
            except RuntimeError as error:
                if device_fault(error):
                    raise
                self._fused = False
                problem = f"torch's attention fails in the vision tower: {first_line(error)}."
                instead = f"Using plain matmuls, which are slower. {OPENCL_ADVICE}"
                warnings.warn(f"{problem}\n{instead}", XrunWarning, stacklevel=1)
        return torch.softmax(q * q.shape[-1] ** -0.5 @ k.mT, -1) @ v


def blocks(count: int, size: int, heartbeat: Heartbeat) -> Iterator[slice]:
    for first in range(0, count, size):
        yield slice(first, first + size)
        heartbeat()
