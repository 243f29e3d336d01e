"""Each kernel equals its twin, in every shape that this CPU can run."""

import re
from dataclasses import replace
from functools import cache, partial

import pytest
import torch

from xrun.kernels import ops
from xrun.kernels.backend import kernels_of
from xrun.kernels.builder import GGUF_FORMATS, CaseBuilder
from xrun.kernels.checking import all_cases, check
from xrun.kernels.config import CAUTIOUS_XE, EMULATED_XE2, XE, cpu_configs
from xrun.kernels.memory import Workspace
from xrun.kernels.packed import Format
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend

CPU = torch.device("cpu")
CASES = all_cases()
SHAPES = [*cpu_configs(), XE, EMULATED_XE2, CAUTIOUS_XE]
# In CI the other CPU shapes run what sets them apart, which is the byte products.
USUAL_SHAPES, APART = (SHAPES[0], XE), "rounded=True gated=False"
# The GPU's matmuls are slow to build, so CI leaves out those that only combine features again.
COMBINED = re.compile(r"int8 group 64.* rounded|(group 96|group 128).* gated=True")
ON_DPAS = re.compile(r"matmul(?!.*(float32|rows=[12]\b|int.*rounded=False))|drafted")


# Of GGUF's formats CI builds three, which have every feature between them.
GGUF = re.compile("|".join(f"format={each}( [a-z]+=|$)" for each in GGUF_FORMATS))
USUAL_GGUF = re.compile(r"(int5 group 256|int6|nl4 group 256)(?!.*(rounded=False|rows=67))")


# A GPU's integer matmul takes half a minute to build for a CPU, so CI builds each feature once.
ONCE = {
    XE: re.compile(
        r"expert.*(96|fp8|=float|32 .*gated=False)|int8 group|zero.*rounded=False"
        r"|int4.*(8200|gated=True rows)"
    ),
    EMULATED_XE2: re.compile(r"expert(?!.*int4 group 32.*gated=True)|int6|group 64|256.*rows=1$"),
}


def is_usual(config, name):
    if config in ONCE and ONCE[config].search(name):
        return False
    if GGUF.search(name):
        if config == SHAPES[0] and "int5 group 256" in name:
            return True
        return (
            bool(USUAL_GGUF.search(name))
            and config in (SHAPES[0], EMULATED_XE2)
            and "matmul" in name
        )
    if config == EMULATED_XE2:  # Only its matmuls and attention of several rows differ from XE's.
        return bool(ON_DPAS.search(name))
    if config == XE and COMBINED.search(name):
        return False
    return config in USUAL_SHAPES or (
        config != CAUTIOUS_XE and APART in name and "zero" not in name
    )


@cache
def backend_for(config, usual):
    """With its cases compiled together."""
    backend = SyclBackend(open_queue(CPU), config, Workspace(CPU))
    ops = (
        case(CaseBuilder(CPU)) for name, case in CASES.items() if is_usual(config, name) == usual
    )
    spirv_images(
        backend.queue.runtime,
        kernels_of(x for op in ops for x in backend.choose(op).lower(backend.workspace)),
    )
    return backend


@pytest.mark.parametrize(
    ("config", "name"),
    [
        pytest.param(x, y, id=f"{x.name}-{y}", marks=() if is_usual(x, y) else pytest.mark.full)
        for x in SHAPES
        for y in CASES
    ],
)
def test_kernel_equals_twin(config, name):
    assert check(CASES[name], backend_for(config, is_usual(config, name))) is None


class Meddling(SyclBackend):
    def __init__(self, meddle):
        super().__init__(open_queue(CPU), SHAPES[0], Workspace(CPU))
        self.meddle = meddle

    def run(self, op):
        super().run(self.meddle(op))


def test_a_wrong_result_is_noticed():
    backend = Meddling(lambda op: replace(op, epsilon=0.011))
    assert "the output has" in check(ops.Norm.case, backend)


def test_many_rows_are_held_to_the_same_tolerance_as_few():
    case = partial(ops.Matmul.case, format=Format("bfloat16"), rounded=False, gated=False, rows=67)
    assert "the output has" in check(case, Meddling(lambda op: replace(op, bias=op.bias * 1.001)))


def test_a_write_beyond_the_output_is_noticed():
    def overrun(op):
        op.out.as_strided([1], [1], op.out.storage_offset() + op.out.numel()).zero_()
        return op

    assert "guard band" in check(partial(ops.Angles.case), Meddling(overrun))
