"""Planted faults that a CPU forgives, and that the strict configs and the fences catch."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor

from tests.kernels.fence import check_fenced
from xrun.kernels.config import XE
from xrun.kernels.op import Launch, Op
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.kernel import LANES, Kernel
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.comparison import check

STRICT = replace(XE, strict=True)
SIZE = XE.subgroups * LANES
SOUND = {"offset": 4, "skew": -1, "idle": -1, "peek": SIZE + 3, "poke": 0, "waits": 1}


class PlantedKernel(Kernel):
    text = Path(__file__).with_name("planted.cpp").read_text()


def kernel_for(config):
    real = config.kernel("planted")
    return PlantedKernel(real.file, real.simd, real.subgroups, real.constants)


class AddPrevious(Op, kw_only=False):
    x: Tensor
    out: Tensor
    arguments: dict

    def reference(self):
        runs = self.x[self.arguments["offset"] :][:SIZE].float()
        self.out.copy_(runs)[LANES:] += runs[:-LANES]

    def lower(self, config, workspace):
        tensors = {"x": self.x, "out": self.out, "scratch": workspace.take("scratch", 1)}
        yield Launch(kernel_for(config), 1, tensors | self.arguments)

    @classmethod
    def case(cls, build, **fault):
        x = build.hold(build.integers(1, 200, SIZE + 4).to(torch.uint8))
        return cls(x, build.output(SIZE), SOUND | fault)


def planted(**fault):
    return partial(AddPrevious.case, **fault)


@pytest.fixture(scope="module", autouse=True)
def compiled():
    spirv_images(open_queue(CPU).runtime, [kernel_for(XE), kernel_for(STRICT)])


@pytest.mark.parametrize("config", [XE, STRICT], ids=["usual", "strict"])
def test_the_kernel_passes_without_a_fault(config):
    assert check_fenced(planted(), config) is None


def test_only_the_reverse_order_catches_a_missing_barrier():
    assert check_fenced(planted(waits=0), XE) is None
    assert "the output has 112 wrong values" in check_fenced(planted(waits=0), STRICT)


@pytest.mark.parametrize("fault", [{"offset": 1}, {"offset": 2}, {"skew": 5}, {"idle": 5}], ids=str)
def test_only_the_strict_config_catches_an_undefined_block_load(fault):
    assert check_fenced(planted(**fault), XE) is None
    assert "the output has" in check_fenced(planted(**fault), STRICT)


def test_only_the_fence_catches_a_read_past_the_end():
    case = planted(peek=SIZE + 4)
    assert check(case, SyclBackend(open_queue(CPU), XE, Workspace(CPU))) is None
    assert check_fenced(case, XE) == "touches byte +0 from the end of a tensor [132] of torch.uint8"


def test_the_workspace_is_fenced_too():
    fault = check_fenced(planted(poke=3), XE)
    assert fault == "touches byte +8 from the end of scratch [1] of torch.float32"
