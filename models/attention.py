"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.operand import Operand, round_up
from xrun.models.cache import Cache
from xrun.models.config import Config
from xrun.models.layers import Linear
from xrun.models.rope import Angles, Rope
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec
from xrun.quant.shard import scaled

QK_NORMS = ("q_norm", "k_norm")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """One layer's settings."""

    rope: Rope | None
    scale: float | None = None  # of the scores, if not 1 / sqrt(head size)
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norms: tuple[str, str] | None = None  # their names
    norm_after: bool = False  # whether they follow rotary
    gated: bool = False
    first_position: int = 0
    window: int | None = None
    causal: bool = True


class Attention:
    def __init__(self, config: Config, loader: Loader, name: str, spec: AttentionSpec) -> None:
        kv_heads, heads = loader.shard.heads(config.kv_heads, config.heads)
        self.heads, self.kv_heads, self.size = len(heads), len(kv_heads), config.head_size
        self.spec, self.rope, self.epsilon = spec, spec.rope, config.epsilon
        self.scale = self.size**-0.5 if spec.scale is None else spec.scale

        def projection(letter: str, count: int, own: range, size: int) -> LinearSpec:
            module, rows = f"{name}.{letter}_proj", (scaled(own, size),)
            # Values need the bits most, and one format keeps the three in one matmul.
            return LinearSpec(
                module, count * size, config.hidden, spec.qkv_bias, own_rows=rows, sensitive=True
            )

        self.qkv = Linear(
            loader,
            projection("q", config.heads, heads, self.size * (1 + spec.gated)),
            projection("k", config.kv_heads, kv_heads, self.size),
            projection("v", config.kv_heads, kv_heads, self.size),
        )
        width, own = config.heads * self.size, scaled(heads, self.size)
        self.readers = self.qkv.matrices
        self.out = Linear(
            loader,
            LinearSpec(f"{name}.o_proj", config.hidden, width, spec.out_bias, own_columns=own),
        )
        self.q_norm = self.k_norm = None
        if spec.qk_norms:
            self.q_norm, self.k_norm = (
                loader.vector(f"{name}.{each}.weight", self.size, config.norm_offset)[: self.size]
                for each in spec.qk_norms
            )

    def reserve(self, cache: Cache) -> None:
        cache.add_pages(self, self.kv_heads, self.size)

    def remember(self, step: Step, x: Operand, angles: Angles) -> None:
        """Cache the keys and values of rows that only others attend to."""
        both = self.qkv.narrow(round_up(self.qkv.sizes[0]), self.qkv.sizes[1:])
        k, v = both.split(both(step, x, "projected"))
        self._rotate(step, k.view(x.rows, -1, self.size)[:, :0], k, v, angles)

    def _rotate(self, step: Step, q: Tensor, k: Tensor, v: Tensor, angles: Angles) -> Tensor:
        pages = step.cache.pages[self]
        queries = step.workspace.take("queries", *q.shape[:2], pages.padded_size)
        step.run(
            ops.Rotary(
                q=q,
                k=k.view(len(k), -1, self.size),
                v=v.view(len(v), -1, self.size),
                q_norm=self.q_norm,
                k_norm=self.k_norm,
                epsilon=self.epsilon,
                norm_after=self.spec.norm_after,
                angles=angles[self.rope] if self.rope else None,
                spans=step.spans,
                pages=pages,
                queries=queries,
            )
        )
        return queries

    def __call__(self, step: Step, x: Operand, angles: Angles) -> Tensor:
        pages = step.cache.pages[self]
        q, k, v = self.qkv.split(self.qkv(step, x, "projected"))
        q = q.view(x.rows, self.heads, -1)  # A gated head's query is followed by its gate.
        queries = self._rotate(step, q[..., : self.size], k, v, angles)
        mixed = step.operand("inner", x.rows, self.heads * self.size, self.out.matrices)
        for segment in step.segments:
            rows = slice(segment.rows.start, segment.rows.stop)
            step.run(
                ops.PagedAttention(
                    queries=queries[rows],
                    spans=step.spans,
                    segment=segment,
                    pages=pages,
                    scale=self.scale,
                    out=mixed.narrow(rows.start, len(segment.rows)),
                    gate=q[rows, :, self.size :] if self.spec.gated else None,
                    first_position=self.spec.first_position,
                    window=self.spec.window,
                    causal=self.spec.causal,
                    dtype=step.workspace.dtype,
                )
            )
        return self.out(step, mixed, "update")
