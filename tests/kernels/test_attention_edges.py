"""Attention's kernels for blocks of queries, at every edge of a tile, a page, a chunk and a split.

Pages hold 32 tokens, and whatever was never written holds NaN.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.kernels.fence import check_fenced
from tests.support.drive import full_but
from xrun.kernels import ops
from xrun.kernels.config import EMULATED_XE2, cpu_configs
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.variants import choose
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import check

REVERSED = replace(EMULATED_XE2, strict=True)
CONFIGS = {"flash": EMULATED_XE2, "flash-reversed": REVERSED, "tiled": cpu_configs()[0]}
# A head of 72 has five sub-groups, and so chunks of 80. Splits are multiples of 128.
EDGES = (16, 32, 80, 128, 160, 256)
LENGTHS = sorted({edge + step for edge in EDGES for step in (-1, 0, 1)})
SHAPE = {"kind": "float16", "size": 72, "sharing": 3, "dtype": "float16", "kv_heads": 1}
FORMS = {
    "causal": {},
    "one split": {"most_splits": 1},
    "window": {"window": 17},
    "window over a split": {"window": 130, "sinks": True},
    "two-way": {"causal": False},
    "two-way window": {"causal": False, "window": 5},
    "first position": {"gated": True},
}


def edge_case(**form):
    """Each length ends a span of two rows. Two longer spans take several blocks of queries."""
    ranges = (*((length - 2, 2) for length in LENGTHS), (0, 1), (5, 0), (0, 22), (107, 43))
    return partial(ops.PagedAttention.case, **SHAPE, ranges=ranges, **form)


class Exact(SyclBackend):
    def rounding(self, op):
        return 0


def without_scores(case, build):
    op = case(build)
    op.queries.zero_()
    return op


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("form", FORMS)
def test_each_query_sees_exactly_its_tokens(config, form):
    """With equal scores no weight is rounded, so one token too many or too few shows."""
    case, backend = (
        edge_case(**FORMS[form]),
        Exact(open_queue(CPU), CONFIGS[config], Workspace(CPU)),
    )
    assert config.startswith(backend.choose(case(CaseBuilder(CPU))).variant.name)
    assert check(partial(without_scores, case), backend) is None


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("form", full_but(["causal", "window over a split"], FORMS))
def test_random_scores_give_the_reference(config, form):
    assert check_fenced(edge_case(**FORMS[form]), CONFIGS[config]) is None


def test_a_window_that_is_one_too_wide_is_noticed():
    class Wider(Exact):
        def run(self, op):
            super().run(replace(op, window=op.window + 1))

    case = partial(without_scores, edge_case(window=130))
    assert "the output has" in check(case, Wider(open_queue(CPU), EMULATED_XE2, Workspace(CPU)))


@pytest.mark.full
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("kind", "size", "sharing"),
    [
        ("bfloat16", 32, 1),
        ("e5m2", 96, 5),
        ("int4", 72, 2),
        ("int8", 176, 3),
        ("int4", 256, 6),
        ("bfloat16", 512, 8),
    ],
)
def test_other_heads_and_caches(config, kind, size, sharing):
    shape = SHAPE | {"kind": kind, "size": size, "sharing": sharing, "dtype": "bfloat16"}
    case = partial(ops.PagedAttention.case, **shape, ranges=((250, 9), (0, 17)), gated=True)
    assert check_fenced(case, CONFIGS[config]) is None


@pytest.mark.parametrize("kind", ["float16", "int8", "e4m3"])
@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40])
def test_a_bfloat16_models_range_does_not_overflow_float16(kind, factor):
    """Queries have any size. So have the values of a cache with scales."""

    def case(build):
        shape = {"size": 128, "sharing": 4, "ranges": ((40, 1),), "dtype": "bfloat16"}
        op = ops.PagedAttention.case(build, kind, **shape)
        op.queries.mul_(factor)
        if kind != "float16":
            keys, values = op.pages.read(0, torch.arange(41))
            op.pages.write(0, 0, keys, values * factor)
        return replace(op, scale=op.scale / factor)

    assert check_fenced(case, EMULATED_XE2) is None


@pytest.mark.parametrize("types", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_float32_never_goes_to_the_matrix_units(types):
    op = ops.PagedAttention.case(CaseBuilder(CPU), types[0], 64, 2, ((9, 1),), dtype=types[1])
    assert choose(op, EMULATED_XE2).variant.name == "plain"
