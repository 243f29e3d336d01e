"""Each kernel equals its twin, in every shape that this CPU can run."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from xrun.kernels import cases
from xrun.kernels.checking import Stage, check
from xrun.kernels.memory import Workspace
from xrun.kernels.queue import open_queue
from xrun.kernels.shape import XE, cpu_shapes
from xrun.kernels.sycl_backend import SyclBackend

CPU = torch.device("cpu")
CASES = cases.all_cases()
SHAPES = [*cpu_shapes(), XE]


@cache
def backend_for(shape):
    backend = SyclBackend(open_queue(CPU), shape, Workspace(CPU))
    backend.prepare([lambda run: [run(case(Stage(CPU))) for case in CASES.values()]])
    return backend


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.name)
def test_kernel_equals_twin(shape, name):
    assert check(CASES[name], backend_for(shape)) is None


class Meddling(SyclBackend):
    def __init__(self, meddle):
        super().__init__(open_queue(CPU), SHAPES[0], Workspace(CPU))
        self.meddle = meddle

    def run(self, op):
        super().run(self.meddle(op))


def test_a_wrong_result_is_noticed():
    backend = Meddling(lambda op: replace(op, epsilon=0.011))
    assert "the output has" in check(cases.norm, backend)


def test_a_write_beyond_the_output_is_noticed():
    def overrun(op):
        op.out.as_strided([1], [1], op.out.storage_offset() + op.out.numel()).zero_()
        return op

    assert "guard band" in check(partial(cases.angles), Meddling(overrun))
