"""Picks hold their tile's number up to the longest context, and attention reads them back."""

from dataclasses import replace

import pytest
import torch

from xrun.kernels import ops
from xrun.kernels.config import XE, cpu_configs
from xrun.kernels.layouts.pages import IndexPages
from xrun.kernels.ops.indexer import LONGEST_CONTEXT
from xrun.kernels.runtime.backend import TorchBackend
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.case_builder import DECODING, CaseBuilder

PAGE = 32
FAR = 40_000  # a tile whose number has its top bit set


@pytest.fixture(params=["torch", "cpu", "xe"])
def backend(request):
    if request.param == "torch":
        return TorchBackend(Workspace(CPU))
    config = XE if request.param == "xe" else cpu_configs()[0]
    return SyclBackend(open_queue(CPU), config, Workspace(CPU))


def test_tiles_are_picked_up_to_the_longest_context(backend):
    """All of the context is page 0, but for one page with the only keys that score."""
    assert LONGEST_CONTEXT == 1_048_576
    build = CaseBuilder(CPU)
    table = torch.zeros(1, LONGEST_CONTEXT // PAGE, dtype=torch.int32)
    table[0, FAR // 2] = 1
    pages = IndexPages.empty(table, "bfloat16", (2, PAGE // 4, 64), 4, build.allocate)
    pages.keys.zero_()[1, 1] = 1  # the second group of tile FAR
    op = ops.PickTiles(
        queries=torch.ones(1, 1, 64),
        first_row=0,
        spans=build.spans([(LONGEST_CONTEXT - 2, 1)]),
        pages=pages,
        budget=1,
        picks=torch.zeros(1, 3, dtype=torch.int32),
        out=build.spans([(0, 1)]),
    )
    backend.run(op)
    backend.wait()
    picks = [divmod(pick % 2**32, 2**16) for pick in op.picks[0].tolist()]
    assert picks == [(0, 0), (FAR, 0x00F0), (65_535, 0xF000)]
    assert op.out.table.tolist() == [[0, 2 * 16 + 14, 1, 0]]


def test_attention_reads_a_far_tile_as_it_does_a_near_one(backend):
    near = ops.PagedAttention.case(
        CaseBuilder(CPU), "bfloat16", 64, 2, DECODING, gated=True, sparse=True
    )
    near.reference()
    expected = near.out.values.clone()
    near.out.values.zero_()
    table = torch.cat([near.pages.table.new_zeros(len(DECODING), FAR // 2), near.pages.table], 1)
    picks = (near.picks.long() + (FAR << 16)).int()
    backend.run(replace(near, pages=replace(near.pages, table=table), picks=picks))
    backend.wait()
    torch.testing.assert_close(near.out.values, expected, rtol=0, atol=1e-4)
