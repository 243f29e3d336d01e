"""Embeddings of the last few tokens. Their table stays on disk, and is indexed by hashes."""

from itertools import count, takewhile

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import BLOCK
from xrun.kernels.ops.lagged import Lagged
from xrun.models.cache import Cache
from xrun.models.config import Config
from xrun.models.layers.basic import Linear, ResidualUpdate
from xrun.models.layers.hyper_connections import GroupedNorm
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec

_HASHING = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


class NgramTable:
    def __init__(self, config: Config, loader: Loader, name: str) -> None:
        self.size, self.each = config.size("ngram_size"), config.size("heads_per_ngram")
        self.width, heads = config.size("ple_embed_dim"), (self.size - 1) * self.each
        if self.width % BLOCK:
            raise config.unsupported(f"n-gram embeddings of width {self.width}")
        self._end = np.ravel(config.get("eos_token_id"))[0]
        tensors, table = loader.tensors, f"{name}.ngram_embedding"
        shards = takewhile(tensors.__contains__, (f"{table}.shard_{x}.weight" for x in count()))
        names = list(shards) or [f"{table}.weight"]
        rows = sum(tensors.matrix_shape(each)[0] for each in names)
        self._table = loader.on_disk(names, rows, self.width // heads)
        for key, length in zip(_HASHING, (self.size, heads, heads), strict=True):
            tensors.claim(f"{name}.{key}", (length,), (torch.int64,))
        scale = f"{table}.weight_scale"
        if scale in tensors:  # FP8 checkpoints have one scale, as a scalar or a vector of one.
            tensors.claim(scale, (1,) if tensors.info(scale).shape else ())

        def read_hashing() -> None:
            self._multipliers, self._sizes, self._offsets = (
                tensors.read(f"{name}.{key}").numpy().copy() for key in _HASHING
            )
            self._scale = np.float32(float(tensors.read(scale)) if scale in tensors else 1)
            ends = self._offsets + self._sizes
            if not (self._sizes.min() > 0 and self._offsets.min() >= 0 and ends.max() <= rows):
                raise tensors.fault(
                    f"has only {rows:,} rows of {table}, fewer than its hashes reach",
                    "Download it again, or use a complete copy of the model.",
                )

        loader.when_loading(read_hashing)

    def read(self, recent: NDArray[np.int32]) -> NDArray[np.float32]:
        """`recent` has each row's token, then earlier ones. An EOS token masks all before it."""
        tokens, earlier = recent.astype(np.int64), recent[:, 1:]
        masked = np.logical_or.accumulate((earlier == self._end) | (earlier < 0), 1)
        tokens[:, 1:][masked] = self._end
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, 1)[:, 1:]
        rows = hashes.repeat(self.each, 1) % self._sizes + self._offsets
        return self._table.read(rows) * self._scale


class NgramLayer:
    """Adds gated n-gram embeddings to the residual streams. Every rank computes all of it."""

    def __init__(self, config: Config, loader: Loader, name: str) -> None:
        self.table = NgramTable(config, loader, f"{name}.ple_embedding")
        self.query_norm, self.key_norm, self.conv_norm = (
            GroupedNorm(config, loader, f"{name}.norm_{x}") for x in ("query", "key", "conv")
        )
        self.width, self.taps = self.query_norm.width, config.size("ple_conv_kernel_size")
        if not 1 < self.taps <= 8:
            raise config.unsupported(f"an n-gram convolution of {self.taps} taps")
        self.key_value = Linear(
            loader,
            LinearSpec(f"{name}.key_proj", self.width, self.table.width),
            LinearSpec(f"{name}.value_proj", config.hidden, self.table.width),
        )
        conv = f"{name}.conv1d.weight"
        loader.tensors.claim(conv, (self.width, 1, self.taps))
        self.conv1d = loader.computed(
            (self.taps, self.width), torch.float32, lambda: loader.tensors.read(conv)[:, 0].T
        )

    def reserve(self, cache: Cache) -> None:
        cache.add_ring(self, (self.width,), reach=(self.taps - 1) * self.table.size)

    def __call__(self, step: Step, streams: Tensor, update: ResidualUpdate | None) -> None:
        take, rows, spans = step.workspace.take, len(streams), step.spans
        recent = take("recent tokens", rows, self.table.size, dtype=torch.int32)
        step.run(
            ops.RecentTokens(tokens=step.tokens, histories=step.histories, spans=spans, out=recent)
        )
        found = take("n-grams", rows, self.table.width)
        step.run(ops.HostLookup(read=self.table.read, keys=recent, out=found))
        x = step.workspace.operand("normed", *found.shape)
        step.run(ops.Gather(x=found, out=x))
        keys, value = self.key_value.split(self.key_value(step, x, "projected"))
        (ring,) = step.cache.recurrent[self]
        lagged = Lagged(take("injected", rows, self.width), ring.places)
        step.run(
            ops.InjectValue(
                streams=streams,
                queries=self.query_norm(step, streams, update).values,
                keys=keys,
                value=value,
                key_norm=self.key_norm.weight,
                out_norm=self.conv_norm.weight,
                epsilon=self.query_norm.epsilon,
                out=lagged.x,
            )
        )
        step.run(
            ops.DilatedConvolve(
                lagged=lagged,
                weight=self.conv1d,
                dilation=self.table.size,
                spans=spans,
                out=streams,
            )
        )
        step.run(ops.Remember(lagged=lagged, spans=spans))
