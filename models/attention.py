"""Grouped-query attention over the paged cache."""

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.operand import Operand
from xrun.models.cache import Cache
from xrun.models.config import Config
from xrun.models.layers import Linear
from xrun.models.step import Step
from xrun.quant.loader import Loader, Part


class Attention:
    def __init__(
        self,
        config: Config,
        loader: Loader,
        name: str,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
    ) -> None:
        self.heads, self.kv_heads, self.size = config.heads, config.kv_heads, config.head_size
        self.epsilon = config.epsilon
        hidden, width, kv_width = config.hidden, self.heads * self.size, self.kv_heads * self.size
        self.qkv = Linear(
            loader,
            Part(f"{name}.q_proj", width, hidden, qkv_bias),
            Part(f"{name}.k_proj", kv_width, hidden, qkv_bias),
            Part(f"{name}.v_proj", kv_width, hidden, qkv_bias),
        )
        self.out = Linear(loader, Part(f"{name}.o_proj", hidden, width, out_bias))
        self.q_norm, self.k_norm = (
            loader.vector(f"{name}.{each}_norm.weight", self.size)[: self.size] if qk_norm else None
            for each in "qk"
        )

    def reserve(self, cache: Cache) -> None:
        cache.add_pages(self, self.kv_heads, self.size)

    def __call__(self, step: Step, x: Operand, angles: Tensor) -> Tensor:
        pages = step.cache.pages[self]
        projected = self.qkv.split(self.qkv(step, x, "projected"))
        q, k, v = (each.view(x.rows, -1, self.size) for each in projected)  # [rows, heads, size]
        queries = step.workspace.take("queries", x.rows, self.heads, pages.padded_size)
        step.run(
            ops.Rotary(
                q=q,
                k=k,
                v=v,
                q_norm=self.q_norm,
                k_norm=self.k_norm,
                epsilon=self.epsilon,
                angles=angles,
                spans=step.spans,
                pages=pages,
                queries=queries,
            )
        )
        mixed = step.workspace.operand("inner", x.rows, self.heads * self.size)
        step.run(
            ops.Attention(
                queries=queries, spans=step.spans, pages=pages, scale=self.size**-0.5, out=mixed
            )
        )
        return self.out(step, mixed, "update")
