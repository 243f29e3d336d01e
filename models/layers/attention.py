"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import Operand, round_up
from xrun.models.cache import Cache
from xrun.models.config import Config
from xrun.models.layers.basic import Linear
from xrun.models.layers.rope import Angles, Rope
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
    causal: bool = True
    sinks: bool = False
    normed_values: bool = False
    keys_as_values: bool = False  # as they are before their norm


class Attention:
    def __init__(
        self,
        config: Config,
        loader: Loader,
        name: str,
        spec: AttentionSpec,
        window: int | None = None,
        source: "Attention | None" = None,
    ) -> None:
        """With a `source`, it has no keys and values of its own, and reads that layer's."""
        self.window, self.source = window, source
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

        letters = "" if source else "k" if spec.keys_as_values else "kv"
        self.qkv = Linear(
            loader,
            projection("q", config.heads, heads, self.size * (1 + spec.gated)),
            *(projection(letter, config.kv_heads, kv_heads, self.size) for letter in letters),
        )
        width, own = config.heads * self.size, scaled(heads, self.size)
        self.readers = self.qkv.matrices
        self.out = Linear(
            loader,
            LinearSpec(f"{name}.o_proj", config.hidden, width, spec.out_bias, own_columns=own),
        )

        def norm(own: str) -> Tensor:
            return loader.vector(f"{name}.{own}.weight", self.size, config.norm_offset)[: self.size]

        self.q_norm = norm(spec.qk_norms[0]) if spec.qk_norms else None
        self.k_norm = norm(spec.qk_norms[1]) if spec.qk_norms and letters else None
        self.v_norm = self.sinks = None
        if spec.normed_values and letters:
            self.v_norm = loader.computed(
                (self.size,), torch.float32, partial(torch.ones, self.size)
            )
        if spec.sinks:
            self.sinks = loader.vector(f"{name}.sinks", config.heads, own=heads)[: self.heads]

    def reserve(self, cache: Cache) -> None:
        if not self.source:
            cache.add_pages(self, self.kv_heads, self.size, self.window)

    def remember(self, step: Step, x: Operand, angles: Angles) -> None:
        """Cache the keys and values of rows that only others attend to."""
        both = self.qkv.narrow(round_up(self.qkv.sizes[0]), self.qkv.sizes[1:])
        k, v = both.split(both(step, x, "projected"))
        self._rotate(step, k.view(x.rows, -1, self.size)[:, :0], k, v, angles)

    def _rotate(self, step: Step, q: Tensor, k: Tensor, v: Tensor, angles: Angles) -> Tensor:
        pages = step.cache.pages[self.source or self]
        queries = step.workspace.take("queries", *q.shape[:2], pages.padded_size)
        step.run(
            ops.Rotary(
                q=q,
                k=k.unflatten(1, (k.shape[1] // self.size, self.size)),
                v=v.unflatten(1, (v.shape[1] // self.size, self.size)),
                q_norm=self.q_norm,
                k_norm=self.k_norm,
                v_norm=self.v_norm,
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
        pages = step.cache.pages[self.source or self]
        q, *others = self.qkv.split(self.qkv(step, x, "projected"))
        k, v = (others[0], others[-1]) if others else (q[:, :0], q[:, :0])
        q = q.view(x.rows, self.heads, -1)  # A gated head's query is followed by its gate.
        queries = self._rotate(step, q[..., : self.size], k, v, angles)
        mixed = step.operand("inner", x.rows, self.heads * self.size, self.out.matrices)
        for segment in step.segments:
            rows = slice(segment.rows.start, segment.rows.stop)
            self._attend(
                step,
                ops.PagedAttention(
                    queries=queries[rows],
                    spans=step.spans,
                    segment=segment,
                    pages=pages,
                    scale=self.scale,
                    out=mixed.narrow(rows.start, len(segment.rows)),
                    gate=q[rows, :, self.size :] if self.spec.gated else None,
                    first_position=self.spec.first_position,
                    sinks=self.sinks,
                    window=self.window,
                    causal=self.spec.causal,
                    dtype=step.workspace.dtype,
                ),
            )
        return self.out(step, mixed, "update")

    def _attend(self, step: Step, dense: ops.PagedAttention) -> None:
        step.run(dense)
