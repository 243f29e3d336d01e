"""Sampling from a real model's vocabulary, whose logits are flat, peaked or tied."""

import numpy as np
import pytest
import torch

from xrun.kernels import ops
from xrun.kernels.config import XE, cpu_configs
from xrun.kernels.layouts.operand import round_up
from xrun.kernels.layouts.spans import Spans
from xrun.kernels.ops.sample import encode_settings
from xrun.kernels.runtime.backend import trace
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.sampling import NOT_FINITE, Sampling

CPU = torch.device("cpu")
VOCABULARY, ROWS = 151_937, 16


def op_for(logits, settings, histories):
    rows = len(logits)
    padded = torch.full((rows, round_up(VOCABULARY)), torch.nan)
    padded[:, :VOCABULARY] = logits
    spans = torch.tensor([(slot, histories.shape[1] - 1, 1, slot) for slot in range(rows)]).int()
    return ops.Sample(
        logits=padded[:, :VOCABULARY],
        vocabulary=VOCABULARY,
        spans=Spans(spans, spans[:, 0].contiguous()),
        tokens=histories[:, -1].clone(),
        settings=torch.from_numpy(settings),
        histories=histories.clone(),
        samples=torch.zeros(rows, dtype=torch.int32),
    )


def draw(*inputs, config=None, workspace=None):
    op = op_for(*inputs)
    backend = SyclBackend(open_queue(CPU), config or cpu_configs()[0], workspace or Workspace(CPU))
    backend.run(op)
    backend.wait()
    return op.samples.tolist()


def rows_of(kind):
    noise = torch.randn(ROWS, VOCABULARY, generator=torch.Generator().manual_seed(0))
    return {
        "equal": 0 * noise,
        "flat": 0.01 * noise,
        "peaked": 4 * noise,
        "tied": (2 * noise).round(),
        "one spike": 0.001 * noise + 12 * (torch.arange(VOCABULARY) == 77),
        "at the end": noise + 20 * (torch.arange(VOCABULARY) > VOCABULARY - 30) - 40,
    }[kind]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("flat", {"top_p": 0.95}),
        ("flat", {"top_p": 0.3}),
        ("flat", {"top_k": 50_000, "top_p": 0.5}),
        ("flat", {"top_k": 20, "repetition_penalty": 1.2}),
        ("equal", {"top_k": 3, "top_p": 0.95}),
        ("equal", {"temperature": 0}),
        ("peaked", {"top_p": 0.95, "temperature": 0.7}),
        ("peaked", {"min_p": 0.05, "temperature": 2}),
        ("peaked", {"top_k": 1_000_000, "top_p": 1e-6}),
        ("peaked", {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.4}),
        ("tied", {"top_k": 7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}),
        ("at the end", {"top_k": 40, "top_p": 0.8, "temperature": 3}),
    ],
)
def test_the_references_tokens(kind, settings):
    logits = rows_of(kind)
    histories = logits.topk(6).indices[:, [0, 1, 2, 1, 4, 1]].int()
    encoded = np.stack([encode_settings(Sampling(**settings), 1, seed) for seed in range(ROWS)])
    (op := op_for(logits[:4], encoded[:4], histories[:4])).reference()
    assert draw(logits[:4], encoded[:4], histories[:4]) == op.samples.tolist()


FILTERS = [
    Sampling(top_k=20, top_p=0.95),
    Sampling(top_p=0.95),
    Sampling(top_p=0.4, temperature=2, repetition_penalty=1.2),
    Sampling(top_k=50_000, top_p=0.7, temperature=3),
    Sampling(top_k=3000, temperature=4),
    Sampling(top_k=20, temperature=0.001),
]


@pytest.mark.parametrize("kind", ["equal", "flat", "peaked", "tied", "at the end", "one spike"])
def test_three_passes_give_the_references_tokens(kind):
    encoded = np.stack([encode_settings(each, 1, seed) for seed, each in enumerate(FILTERS)])
    inputs = rows_of(kind)[: len(FILTERS)], encoded, torch.zeros(len(FILTERS), 1).int()
    (op := op_for(*inputs)).reference()
    for config in (cpu_configs()[0], XE):
        workspace = Workspace(CPU)
        assert draw(*inputs, config=config, workspace=workspace) == op.samples.tolist()
        # The stages after the third read only the list. It is long only if many scores are alike.
        most = {"equal": 0, "flat": 0.03, "peaked": 0.05, "at the end": 0.5}.get(kind, 1)
        assert workspace.buffers["sample lengths"].max() <= most * VOCABULARY
    groups = [launch.groups for launch in trace(lambda run: run(op), XE, workspace)]
    assert groups == [60, 60, 60, len(FILTERS)]


def test_a_logit_that_is_not_finite_fails_its_row_alone():
    logits, histories = rows_of("peaked"), torch.zeros(ROWS, 1, dtype=torch.int32)
    logits[1, -1], logits[2, 0], logits[3, 70_000] = torch.nan, torch.inf, -torch.inf
    encoded = np.stack([encode_settings(Sampling(top_p=0.9), 1, seed) for seed in range(ROWS)])
    expected = draw(logits, encoded, histories)
    assert [row for row, token in enumerate(expected) if token == NOT_FINITE] == [1, 2, 3]
