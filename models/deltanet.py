"""Gated DeltaNet: a mixer whose state has a fixed size, however long the sequence is."""

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.operand import BLOCK, Operand
from xrun.models.cache import Cache
from xrun.models.config import Config
from xrun.models.layers import Linear
from xrun.models.step import Step
from xrun.quant.loader import Loader, Part


class DeltaNet:
    def __init__(self, config: Config, loader: Loader, name: str) -> None:
        self.key_heads = config.size("linear_num_key_heads")
        self.heads = config.size("linear_num_value_heads")
        self.key_size = config.size("linear_key_head_dim")
        self.value_size = config.size("linear_value_head_dim")
        self.taps, self.epsilon = config.size("linear_conv_kernel_dim"), config.epsilon
        if self.key_size % BLOCK or self.value_size % BLOCK or self.heads % self.key_heads:
            raise config.unsupported("DeltaNet heads of these sizes")
        self.width = self.heads * self.value_size
        self.channels = 2 * self.key_heads * self.key_size + self.width
        sizes = {"qkv": self.channels, "z": self.width, "b": self.heads, "a": self.heads}
        self.in_proj = Linear(
            loader,
            *(Part(f"{name}.in_proj_{key}", size, config.hidden) for key, size in sizes.items()),
        )
        self.out_proj = Linear(loader, Part(f"{name}.out_proj", config.hidden, self.width))
        loader.tensors.claim(conv := f"{name}.conv1d.weight", (self.channels, 1, self.taps))
        self.conv1d = loader.computed(
            (self.taps, self.channels), torch.float32, lambda: loader.tensors.read(conv)[:, 0].T
        )
        self.a_log = loader.vector(f"{name}.A_log", self.heads)[: self.heads]
        self.dt_bias = loader.vector(f"{name}.dt_bias", self.heads)[: self.heads]
        self.norm = loader.vector(f"{name}.norm.weight", self.value_size)

    def reserve(self, cache: Cache) -> None:
        cache.add_ring(self, (self.channels,), reach=self.taps - 1)
        cache.add_ring(self, (self.heads, self.value_size, self.key_size))

    def __call__(self, step: Step, x: Operand, angles: Tensor) -> Tensor:
        inputs, states = step.cache.rings[self]
        qkv, z, b, a = self.in_proj.split(self.in_proj(step, x, "projected"))
        mixed = step.workspace.take("queries", x.rows, self.channels)
        step.run(
            ops.Convolve(
                x=qkv,
                weight=self.conv1d,
                spans=step.spans,
                rings=inputs.places,
                key_heads=self.key_heads,
                key_size=self.key_size,
                out=mixed,
            )
        )
        out = step.workspace.operand("inner", x.rows, self.width)
        step.run(
            ops.Delta(
                mixed=mixed,
                z=z,
                a=a,
                b=b,
                a_log=self.a_log,
                dt_bias=self.dt_bias,
                norm=self.norm,
                epsilon=self.epsilon,
                key_heads=self.key_heads,
                spans=step.spans,
                states=states.places,
                out=out,
            )
        )
        return self.out_proj(step, out, "update")
