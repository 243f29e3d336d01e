"""The small Gemma 4's embedding for each layer. Its large table stays on disk."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.models.config import Config
from xrun.models.layers.basic import Linear, ResidualUpdate, RMSNorm
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec

_BUFFER = "layer inputs"


class PerLayerEmbedding:
    """(the token's row + a normed projection of its embedding) / sqrt(2), for all layers."""

    def __init__(self, config: Config, loader: Loader, name: str) -> None:
        self.size = config.size("hidden_size_per_layer_input")
        if self.size % BLOCK:
            raise config.unsupported(f"per-layer embeddings of width {self.size}")
        width, rows = config.layers * self.size, config.size("vocab_size_per_layer_input")
        self.table = loader.on_disk([f"{name}.embed_tokens_per_layer.weight"], rows, width)
        projection = LinearSpec(f"{name}.per_layer_model_projection", width, config.hidden)
        self.projection = Linear(loader, projection)
        norm = f"{name}.per_layer_projection_norm.weight"
        self.norm = loader.vector(norm, self.size, gain=0.5**0.5)
        self.epsilon = config.epsilon * config.hidden  # in place of scaling the projection down

    def __call__(self, step: Step, embedded: Tensor) -> Tensor:
        x = step.workspace.operand("normed", *embedded.shape)
        inputs = step.workspace.take(_BUFFER, step.rows, self.projection.sizes[0])
        step.run(ops.HostLookup(read=self._read, keys=step.tokens, out=inputs))
        step.run(ops.Gather(x=embedded, out=x))
        projected = self.projection(step, x, "projected").view(-1, self.size)
        step.run(
            ops.Norm(
                residual=inputs.view(-1, self.size),
                update=projected,
                update_weight=self.norm,
                weight=self.norm,
                out=Operand(projected),  # Only the sum is wanted.
                width=self.size,
                epsilon=self.epsilon,
            )
        )
        return embedded

    def _read(self, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
        return self.table.read(tokens) * np.float32((self.size / 2) ** 0.5)


class LayerInput:
    """A third part of a block, which the stream gates. Every rank computes all of it."""

    def __init__(self, config: Config, loader: Loader, name: str) -> None:
        self.size, hidden = config.size("hidden_size_per_layer_input"), config.hidden
        self.number, self.layers = int(name.rpartition(".")[2]), config.layers
        self.gate = Linear(loader, LinearSpec(f"{name}.per_layer_input_gate", self.size, hidden))
        self.out = Linear(loader, LinearSpec(f"{name}.per_layer_projection", hidden, self.size))
        self.norm = RMSNorm(config, loader, f"{name}.post_per_layer_input_norm")
        self.activation = config.activation

    def __call__(self, step: Step, residual: Tensor, update: ResidualUpdate) -> ResidualUpdate:
        x = self.norm(step, residual, update)  # for the sum, which the gate reads without a norm
        step.run(ops.Gather(x=residual, out=x))
        own = step.workspace.take(_BUFFER, x.rows, self.layers, self.size)[:, self.number]
        gate, inner = self.gate(step, x, "projected"), step.workspace.operand("inner", *own.shape)
        step.run(ops.Activate(gate=gate, up=own, out=inner, activation=self.activation))
        return ResidualUpdate(self.out(step, inner, "update"), self.norm.weight)
