"""The sampling kernel against transformers' logits processors."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from xrun.kernels import ops
from xrun.kernels.config import cpu_configs
from xrun.kernels.layouts.spans import Spans
from xrun.kernels.ops.sample import encode_settings
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.sampling import Sampling

CPU = torch.device("cpu")
VOCABULARY = 32
LOGITS = torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(1)) * 1.5


def draw(sampling, seeds, history=(0,), prompt_length=1, logits=LOGITS):
    count = len(seeds)
    settings = np.stack([encode_settings(sampling, prompt_length, seed) for seed in seeds])
    spans = torch.tensor([(slot, len(history) - 1, 1, slot) for slot in range(count)]).int()
    samples = torch.zeros(count, dtype=torch.int32)
    backend = SyclBackend(open_queue(CPU), cpu_configs()[0], Workspace(CPU))
    backend.run(
        ops.Sample(
            logits=logits.repeat(count, 1),
            vocabulary=VOCABULARY,
            spans=Spans(spans, spans[:, 0].contiguous()),
            tokens=torch.full((count,), history[-1], dtype=torch.int32),
            settings=torch.from_numpy(settings),
            histories=torch.tensor(history).int().repeat(count, 1),
            samples=samples,
        )
    )
    backend.wait()
    return samples


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.6}, [hf.TemperatureLogitsWarper(0.6)]),
        ({"top_k": 5}, [hf.TopKLogitsWarper(5)]),
        ({"top_p": 0.8}, [hf.TopPLogitsWarper(0.8)]),
        ({"min_p": 0.15}, [hf.MinPLogitsWarper(0.15)]),
        (
            {"repetition_penalty": 2.0, "temperature": 1.4, "top_k": 12, "top_p": 0.9},
            [
                hf.RepetitionPenaltyLogitsProcessor(2.0),
                hf.TemperatureLogitsWarper(1.4),
                hf.TopKLogitsWarper(12),
                hf.TopPLogitsWarper(0.9),
            ],
        ),
    ],
)
def test_samples_follow_the_distribution(settings, processors):
    history, count = LOGITS.topk(3).indices.tolist(), 8000
    scores = hf.LogitsProcessorList(processors)(torch.tensor([history]), LOGITS[None].clone())[0]
    expected = scores.softmax(0) * count
    found = draw(Sampling(**settings), range(count), history).bincount(minlength=VOCABULARY)
    kept = expected > 0
    assert found[~kept].sum() == 0
    freedom = int(kept.sum()) - 1
    chi_square = ((found - expected) ** 2 / expected)[kept].sum()
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize(
    ("settings", "prompt_length", "expected"),
    [
        ({"presence_penalty": 0.9}, 1, 0),  # Token 0 leads by 1, and was generated twice.
        ({"presence_penalty": 1.1}, 1, 1),
        ({"frequency_penalty": 0.45}, 1, 0),
        ({"frequency_penalty": 0.55}, 1, 1),
        ({"frequency_penalty": 2, "presence_penalty": 2}, 3, 0),  # The prompt does not count.
    ],
)
def test_presence_and_frequency(settings, prompt_length, expected):
    logits = torch.tensor([5.0, 4.0] + [0.0] * (VOCABULARY - 2))
    sampling = Sampling(temperature=0, **settings)
    assert draw(sampling, [0], (0, 0, 0), prompt_length, logits).item() == expected


def test_positions_get_independent_noise():
    flat, seeds = torch.zeros(VOCABULARY), range(3200)
    first, second = (draw(Sampling(), seeds, (0,) * length, logits=flat) for length in (1, 2))
    assert 60 < (first == second).sum() < 140
