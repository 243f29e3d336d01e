"""Whole models through the emulation of Xe2's matrix units, and what follows where they fail."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from tests.support.drive import (
    answer,
    answer_all,
    logits,
    prompt,
    request,
    start,
)
from tests.support.oracle import reference_tokens
from xrun.errors import ModelError, XrunWarning
from xrun.kernels import ops
from xrun.kernels.config import EMULATED_ALCHEMIST, EMULATED_XE2, XE2
from xrun.kernels.layouts.packed import Format
from xrun.kernels.runtime import kernel as source
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import check

pytestmark = pytest.mark.filterwarnings("error::xrun.errors.XrunWarning")

CPU = torch.device("cpu")
SHORT = replace(EMULATED_XE2, torch_rows=64)  # so that the passage is a long prefill chunk
INT4 = {"dtype": "bfloat16", "quantization": "int4", "group_size": 32}


class Watched(SyclBackend):
    def __init__(self, config=EMULATED_XE2):
        super().__init__(open_queue(CPU), config, Workspace(CPU, True, "bfloat16"))
        self.matmuls = set()

    def distrusting(self):
        """With a queue that has loaded nothing, and knows of no earlier check."""
        self.queue = Queue(self.queue.runtime, self.queue.launcher, CPU, self.queue.address)
        self.queue.is_trusted = lambda key: False
        return self

    def run(self, op):
        if isinstance(op, ops.Matmul):
            self.matmuls.add((self.choose(op).variant.name, bool(op.routing), op.x.values.dtype))
        super().run(op)


def assert_keeps_its_tokens(trained, backend):
    """One prompt is a long chunk. Then three sequences check drafts side by side."""
    engine = start(trained.folder, using=backend, **INT4)
    long, *short = (trained.passage[:length] for length in (100, 9, 30))
    expected = [reference_tokens(trained.folder, each, 6) for each in (long, *short)]
    assert answer_all(engine, [request(each, 6) for each in short]) == expected[1:]
    assert answer(engine, long, 6) == expected[0]
    assert answer(engine, short[0], 6) == expected[1]


@pytest.mark.full
def test_a_hybrid_with_drafts_keeps_its_tokens(trained):
    assert_keeps_its_tokens(trained, backend := Watched(SHORT))
    assert {("dpas", False, torch.float32), ("gemm", False, torch.bfloat16)} <= backend.matmuls


@pytest.mark.full
def test_a_hybrid_keeps_its_tokens_on_alchemist(trained):
    assert_keeps_its_tokens(trained, backend := Watched(EMULATED_ALCHEMIST))
    assert {name for name, *_ in backend.matmuls} == {"gemm", "dp4a"}


@pytest.mark.full
@pytest.mark.parametrize(("length", "variant"), [(9, "dpas"), (90, "gemm")])
def test_experts_keep_their_logits(tiny, length, variant):
    """Each token takes every expert, so that rounding cannot change the choice."""
    folder, tokens = tiny("qwen3_moe", num_experts=3, num_experts_per_tok=3), prompt(length)
    found = logits(start(folder, using=(backend := Watched()), **INT4), tokens)
    rounded, exact = (
        logits(start(folder, backend="torch", **INT4 | {"dtype": dtype}), tokens)
        for dtype in ("bfloat16", "float32")
    )
    # The kernels may stray from float32 about as far as the reference's own rounding does.
    assert (found - exact).std() < 1.2 * (rounded - exact).std() < 0.05 * exact.std()
    assert (variant, True, torch.float32) in backend.matmuls


@pytest.mark.full
def test_a_wrong_lane_order_is_caught_at_start_up(trained, monkeypatch):
    right, body = source._read("dpas.hpp"), source.Kernel._body
    wrong = right.replace("broadcast(int(x[row]), lane)", "broadcast(int(x[row]), lane ^ 1)")
    assert wrong != right

    def with_wrong_units(kernel):
        return (wrong if dict(kernel.constants).get("Matrix") == "int8" else "") + body(kernel)

    monkeypatch.setattr(source.Kernel, "_body", with_wrong_units)
    monkeypatch.setattr("xrun.kernels.config._shared", cache(source.Kernel))
    backend = Watched(SHORT).distrusting()
    with pytest.warns(XrunWarning, match=r"(?s)matmul \(dpas.* is wrong.*Using matmul \(dp4a"):
        assert_keeps_its_tokens(trained, backend)
    assert {name for name, *_ in backend.matmuls} == {"dp4a", "gemm"}


def test_a_wrong_16_bit_output_is_caught_at_start_up(monkeypatch):
    lower = ops.Norm.lower

    def wrong_in_16_bits(op, *arguments):
        return lower(replace(op, epsilon=1) if op.out.values.itemsize == 2 else op, *arguments)

    def both(run):
        for dtype in (torch.bfloat16, torch.float32):
            run(ops.Norm.case(CaseBuilder(CPU, dtype)))

    Watched().distrusting().prepare([both])
    monkeypatch.setattr(ops.Norm, "lower", wrong_in_16_bits)
    with pytest.warns(XrunWarning), pytest.raises(ModelError, match="Kernel norm"):
        Watched().distrusting().prepare([both])


def test_a_device_without_the_units_gives_way_to_dp4a():
    case = partial(
        ops.Matmul.case, format=Format("int4", 32, "float16"), rounded=True, gated=False, rows=5
    )
    backend = Watched(XE2)
    with pytest.warns(XrunWarning, match=r"(?s)matmul \(dpas.* fails.*Using matmul \(dp4a"):
        backend.prepare([lambda run: run(case(CaseBuilder(CPU)))])
    assert check(case, backend) is None


@pytest.mark.full
def test_without_the_gemm_and_torchs_matmul_no_input_is_in_16_bits(trained, monkeypatch):
    def no_primitive(*arguments, **options):
        raise RuntimeError("OpenCL device not found")

    backend = Watched(SHORT).distrusting()
    backend.refused.add(f"matmul (gemm, {SHORT.name})")
    monkeypatch.setattr(torch, "mm", no_primitive)
    with pytest.warns(XrunWarning, match="OpenCL device not found"):
        assert_keeps_its_tokens(trained, backend)
    assert {dtype for *_, dtype in backend.matmuls} == {torch.float32}
