"""Sampling from a vocabulary that is split over ranks picks the very tokens of one rank."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.threads import queue_for
from xrun.engine.distributed.channel import SharedChannel
from xrun.engine.distributed.collectives import host_all_reduce
from xrun.kernels import ops
from xrun.kernels.config import XE, cpu_configs
from xrun.kernels.layouts.operand import round_up
from xrun.kernels.layouts.spans import Spans
from xrun.kernels.ops.sample import Split, encode_settings, filters_of
from xrun.kernels.runtime.backend import trace
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.quant.shard import Shard
from xrun.sampling import NOT_FINITE, Sampling

CPU = torch.device("cpu")
VOCABULARY, ROWS = 151_937, 16


def op_for(logits, settings, histories, own=range(VOCABULARY), split=None):
    rows = len(logits)
    padded = torch.full((rows, round_up(len(own))), torch.nan)
    padded[:, : len(own)] = logits[:, own.start : own.stop]
    spans = torch.tensor([(slot, histories.shape[1] - 1, 1, slot) for slot in range(rows)]).int()
    return ops.Sample(
        logits=padded[:, : len(own)],
        vocabulary=VOCABULARY,
        spans=Spans(spans, spans[:, 0].contiguous()),
        tokens=histories[:, -1].clone(),
        settings=torch.from_numpy(settings),
        histories=histories.clone(),
        samples=torch.zeros(rows, dtype=torch.int32),
        split=split,
    )


def draw(*inputs, config=None, workspace=None):
    op = op_for(*inputs)
    queue = queue_for(op.split.group.rank if op.split else 0, CPU)
    backend = SyclBackend(queue, config or cpu_configs()[0], workspace or Workspace(CPU))
    backend.run(op)
    backend.wait()
    return op.samples.tolist()


def draw_on_ranks(ranks, logits, settings, histories, config=None):
    first, filters = SharedChannel.create(ranks), np.array([filters_of(x) for x in settings]).any(0)

    def on_rank(rank):
        channel, own = SharedChannel(os.dup(first.descriptor), rank, ranks), Shard(rank, ranks)
        group = Group(rank, ranks, partial(host_all_reduce, channel))
        tokens = own.columns(VOCABULARY)
        try:
            split = Split(group, tokens.start, filters)
            return draw(logits, settings, histories, tokens, split, config=config)
        except BaseException:
            channel.close()
            raise

    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(on_rank, range(ranks)))


def rows_of(kind):
    noise = torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    return {
        "equal": 0 * noise,
        "flat": 0.01 * noise,
        "peaked": 4 * noise,
        "tied": (2 * noise).round(),
        "one spike": 0.001 * noise + 12 * (torch.arange(VOCABULARY) == 77),
        "on one rank": noise + 20 * (torch.arange(VOCABULARY) > VOCABULARY - 30) - 40,
    }[kind]


@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("flat", 4, {"top_p": 0.95}),
        ("flat", 3, {"top_p": 0.3}),
        ("flat", 2, {"top_k": 50_000, "top_p": 0.5}),
        ("flat", 4, {"top_k": 20, "repetition_penalty": 1.2}),
        ("equal", 4, {"top_k": 3, "top_p": 0.95}),
        ("equal", 3, {"temperature": 0}),
        ("peaked", 4, {"top_p": 0.95, "temperature": 0.7}),
        ("peaked", 3, {"min_p": 0.05, "temperature": 2}),
        ("peaked", 2, {"top_k": 1_000_000, "top_p": 1e-6}),
        ("peaked", 4, {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.4}),
        ("tied", 3, {"top_k": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}),
        ("on one rank", 4, {"top_k": 40, "top_p": 0.8, "temperature": 3}),
    ],
)
def test_the_tokens_of_one_rank(kind, ranks, settings):
    logits = rows_of(kind)
    histories = logits.topk(6).indices[:, [0, 1, 2, 1, 4, 1]].int()
    encoded = np.stack([encode_settings(Sampling(**settings), 1, seed) for seed in range(ROWS)])
    expected = draw(logits, encoded, histories)
    assert draw_on_ranks(ranks, logits, encoded, histories) == [expected] * ranks


FILTERS = [
    Sampling(top_k=20, top_p=0.95),
    Sampling(top_p=0.95),
    Sampling(top_p=0.4, temperature=2, repetition_penalty=1.2),
    Sampling(top_k=50_000, top_p=0.7, temperature=3),
    Sampling(top_k=3000, temperature=4),
    Sampling(top_k=20, temperature=0.001),
]


@pytest.mark.parametrize("kind", ["equal", "flat", "peaked", "tied", "on one rank", "one spike"])
def test_three_passes_give_the_references_tokens(kind):
    encoded = np.stack([encode_settings(each, 1, seed) for seed, each in enumerate(FILTERS)])
    inputs = rows_of(kind)[: len(FILTERS)], encoded, torch.zeros(len(FILTERS), 1).int()
    (op := op_for(*inputs)).reference()
    for config in (cpu_configs()[0], XE):
        workspace = Workspace(CPU)
        assert draw(*inputs, config=config, workspace=workspace) == op.samples.tolist()
        # The stages after the third read only the list. It is long only if many scores are alike.
        most = {"equal": 0, "flat": 0.03, "peaked": 0.05, "on one rank": 0.5}.get(kind, 1)
        assert workspace.buffers["sample lengths"].max() <= most * VOCABULARY
    groups = [launch.groups for launch in trace(lambda run: run(op), XE, workspace)]
    assert groups == [60, 60, 60, len(FILTERS)]
    if kind == "flat":
        assert draw_on_ranks(3, *inputs, XE) == [op.samples.tolist()] * 3


def test_the_cut_of_top_p_on_flat_logits_is_made_over_all_ranks():
    """A cut made on each rank alone would keep tokens of the last, which here has none."""
    logits = torch.linspace(0.01, 0, VOCABULARY).repeat(ROWS, 1)
    histories, drawn = torch.zeros(ROWS, 1, dtype=torch.int32), []
    for first in range(0, 4 * ROWS, ROWS):
        encoded = [encode_settings(Sampling(top_p=0.6), 1, first + row) for row in range(ROWS)]
        drawn += draw_on_ranks(4, logits, np.stack(encoded), histories)[0]
    assert 0.55 < max(drawn) / VOCABULARY < 0.6


def test_a_fault_on_one_rank_fails_that_row_on_all():
    logits, histories = rows_of("peaked"), torch.zeros(ROWS, 1, dtype=torch.int32)
    logits[1, -1], logits[2, 0], logits[3, 70_000] = torch.nan, torch.inf, -torch.inf
    encoded = np.stack([encode_settings(Sampling(top_p=0.9), 1, seed) for seed in range(ROWS)])
    expected = draw(logits, encoded, histories)
    assert [row for row, token in enumerate(expected) if token == NOT_FINITE] == [1, 2, 3]
    assert draw_on_ranks(3, logits, encoded, histories) == [expected] * 3
