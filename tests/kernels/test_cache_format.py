"""What an integer KV cache gives back, against the numbers that went in."""

import pytest
import torch

from xrun.kernels.layouts.cache_format import hadamard
from xrun.kernels.runtime.memory import CPU
from xrun.kernels.selfcheck.case_builder import CaseBuilder

TOKENS = 256


def stored(kind, keys, queries=None):
    """The keys and the values that come back, when `keys` serve as both."""
    pages = CaseBuilder(CPU).pages(kind, 1, keys.shape[2], [TOKENS])
    guide = None if queries is None else hadamard(queries, pages.format.key_rotation)
    pages.write(0, 0, keys, keys, guide)
    return pages.read(0, torch.arange(TOKENS))


def noise(size, seed=0, heads=1):
    return torch.randn(TOKENS, heads, size, generator=torch.Generator().manual_seed(seed))


def test_the_rotation_is_sylvesters_matrix():
    signs = [[(-1) ** (row & column).bit_count() for column in range(16)] for row in range(16)]
    assert torch.equal(hadamard(torch.eye(16), 16), torch.tensor(signs) / 4)


@pytest.mark.parametrize("size", [64, 72, 256])
@pytest.mark.parametrize(("kind", "levels"), [("int8", 254), ("int4", 16)])
def test_the_error_is_that_of_uniform_rounding(kind, levels, size):
    """The largest of some hundred normal numbers is 2.5 to 3. A step's error is 1 / √12 of it."""
    x = noise(size)
    for found in stored(kind, x):
        assert (found - x).std() == pytest.approx(2 * 2.8 / levels / 12**0.5, rel=0.15)


def test_one_large_channel_does_not_coarsen_a_key():
    """Without the rotation, its size of 30 would make the error ten times the usual 0.1."""
    keys = noise(128)
    keys[..., 5] = 30
    assert (stored("int4", keys)[0] - keys).std() < 0.25


def test_an_int4_key_keeps_its_score_for_its_own_queries():
    keys, queries = noise(128), noise(128, seed=1, heads=3)
    plain, guided = (stored("int4", keys, guide)[0] - keys for guide in (None, queries))
    total = queries.sum(1, keepdim=True)
    assert (guided * total).sum(2).std() < 0.3 * (plain * total).sum(2).std()
    assert guided.std() < 1.05 * plain.std()
