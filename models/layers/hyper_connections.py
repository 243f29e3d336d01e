"""Hyper-connections: a residual of several streams. A layer reads a mix, and writes with gates."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import BLOCK, Operand, round_up
from xrun.models.config import Config
from xrun.models.layers.basic import Linear, ResidualUpdate
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec, Matrix

STREAMS = "streams"  # the workspace buffer that holds the residual streams


class GroupedNorm:
    def __init__(self, config: Config, loader: Loader, name: str, gain: float = 1.0) -> None:
        self.count, self.epsilon = config.size("hc_count"), config.epsilon
        if config.hidden % BLOCK or self.count > 8:
            raise config.unsupported(f"{self.count} streams of width {config.hidden}")
        self.width = self.count * config.hidden
        self.weight = loader.vector(f"{name}.weight", self.width, config.norm_offset, gain=gain)

    def __call__(
        self, step: Step, streams: Tensor, update: ResidualUpdate | None, begins: bool = False
    ) -> Operand:
        """Add `update` to each stream, gated by `update.gain`, and norm each stream separately."""
        out = step.workspace.operand("wide", *streams.shape)
        step.run(
            ops.StreamNorm(
                streams=streams,
                update=update.values if update else None,
                gates=update.gain if update else None,
                weight=self.weight,
                out=out,
                count=self.count,
                epsilon=self.epsilon,
                begins=begins,
            )
        )
        return out


class HyperConnection:
    """Mixes the streams into a layer's input. Every rank computes all of it."""

    def __init__(self, config: Config, loader: Loader, name: str, writes: bool = True) -> None:
        count, rank = config.size("hc_count"), config.size("hc_lowrank")
        # The mean, the low-rank mix and the gates all divide by the count, so the norm does that.
        self.norm = GroupedNorm(config, loader, f"{name}.hc_norm", 1 / count)
        part, width = partial(LinearSpec, sensitive=True), self.norm.width
        gates = [part(f"{name}.block_inject_weight", count, width)] if writes else []
        self.down = Linear(loader, part(f"{name}.input_mix_weight_down", rank, width), *gates)
        self.up = Linear(loader, part(f"{name}.input_mix_weight_up", width, rank))
        self._ones = loader.constant(torch.ones(1, round_up(rank)))

    def __call__(self, step: Step, streams: Tensor, update: ResidualUpdate | None) -> Operand:
        return self.read(step, streams, update, ())[0]

    def read(
        self, step: Step, streams: Tensor, update: ResidualUpdate | None, readers: Sequence[Matrix]
    ) -> tuple[Operand, Tensor]:
        """A layer's input, and the gates for its update."""
        normed, rows, rank = self.norm(step, streams, update), len(streams), self._ones.shape[1]
        low, gates = self.down(step, normed, "stream gates").tensor_split([rank], 1)
        inner = step.workspace.operand("inner", rows, rank)
        step.run(ops.Activate(gate=low, up=self._ones.expand(rows, -1), out=inner))
        out = step.operand("normed", rows, self.norm.width // self.norm.count, readers)
        step.run(ops.MixStreams(x=normed.values, gates=self.up(step, inner, "projected"), out=out))
        return out, gates[:, : self.norm.count]

    def spread(self, step: Step, embedded: Tensor) -> Tensor:
        """Start every stream as a copy of the embedding."""
        streams = step.workspace.take(STREAMS, len(embedded), self.norm.width)
        self.norm(step, streams, ResidualUpdate(embedded), begins=True)
        return streams
