"""Grouped-query attention over the paged cache."""

from dataclasses import dataclass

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
    scale: float | None = None  # of the scores, if not 1 / sqrt(head size)
    qkv_bias: bool | None = None  # None follows the config's attention_bias.
    out_bias: bool | None = None
    qk_norms: tuple[str, str] | None = None  # the names of the per-head norms of q and k
    norm_after: bool = False  # whether those norms come after rotary
    gated: bool = False  # whether the q projection also gives a gate for the output
    first_position: int = 0  # the first position that holds a KV entry
    causal: bool = True
    sinks: bool = False
    normed_values: bool = False
    keys_as_values: bool = False  # whether the k projection, before its norm, also serves as v


class Attention:
    def __init__(
        self,
        config: Config,
        loader: Loader,
        name: str,
        spec: AttentionSpec,
        rope: Rope | None,
        window: int | None = None,
        source: "Attention | None" = None,
    ) -> None:
        """With a `source`, this layer has no keys or values, and reads that layer's KV cache."""
        self.window, self.source = window, source
        kv_heads, heads = loader.shard.heads(config.kv_heads, config.heads)
        self.heads, self.kv_heads, self.size = len(heads), len(kv_heads), config.head_size
        self.spec, self.rope, self.epsilon = spec, rope, config.epsilon
        bias = config.get("attention_bias", False)
        qkv_bias = bias if spec.qkv_bias is None else spec.qkv_bias
        out_bias = bias if spec.out_bias is None else spec.out_bias
        self.scale = self.size**-0.5 if spec.scale is None else spec.scale

        def projection(letter: str, count: int, own: range, size: int) -> LinearSpec:
            module, rows = f"{name}.{letter}_proj", (scaled(own, size),)
            # Only v needs the extra bits, but one format for q, k and v keeps them in one matmul.
            return LinearSpec(
                module, count * size, config.hidden, qkv_bias, own_rows=rows, sensitive=True
            )

        letters = "k" if spec.keys_as_values else "kv"
        if source:
            letters = ""
        self.qkv = Linear(
            loader,
            projection("q", config.heads, heads, 2 * self.size if spec.gated else self.size),
            *(projection(letter, config.kv_heads, kv_heads, self.size) for letter in letters),
        )
        width, own = config.heads * self.size, scaled(heads, self.size)
        self.readers = self.qkv.matrices
        out = LinearSpec(f"{name}.o_proj", config.hidden, width, out_bias, own_columns=own)
        self.out = Linear(loader, out)

        def norm(own: str) -> Tensor:
            return loader.vector(f"{name}.{own}.weight", self.size, config.norm_offset)[: self.size]

        self.q_norm = norm(spec.qk_norms[0]) if spec.qk_norms else None
        self.k_norm = norm(spec.qk_norms[1]) if spec.qk_norms and letters else None
        self.v_norm = self.sinks = None
        if spec.normed_values and letters:
            self.v_norm = loader.constant(torch.ones(self.size))
        if spec.sinks:
            self.sinks = loader.vector(f"{name}.sinks", config.heads, own=heads)[: self.heads]

    def reserve(self, cache: Cache) -> None:
        if not self.source:
            cache.add_pages(self, self.kv_heads, self.size, self.window)

    def write_kv(self, step: Step, x: Operand, angles: Angles) -> None:
        """Write these rows' keys and values to the KV cache, without attending."""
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
