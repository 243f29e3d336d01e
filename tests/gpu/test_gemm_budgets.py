"""What the GEMM's inner loop may cost, counted in its assembly."""

from functools import partial

import pytest

from benchmarks.xe.demands.attention import dpas_count
from benchmarks.xe.demands.matmul import gemm_loop
from tests.gpu.test_build import config_of
from tests.gpu.test_delta_budgets import by_file
from xrun.kernels import ops
from xrun.kernels.layouts.packed import Format
from xrun.kernels.selfcheck.case_builder import GGUF_FORMATS
from xrun.quant.policy import MIX

pytestmark = pytest.mark.gpu_build

# Each format, and its instructions for a dpas on Xe2 and on Alchemist.
BUDGETS = {
    "int4": (Format("int4", 128, "float16"), 14, 26),
    "int8": (Format("int8", 128, "float16"), 17, 36),
    "bf16": (Format("bfloat16"), 5, 18),
    "fp8": (Format("e4m3", 128, "bfloat16"), 16, 48),
    "Q4_K": (GGUF_FORMATS[0], 12, 33),
    "MXFP4": (GGUF_FORMATS[5], 18, 67),
    "IQ4_XS": (MIX[4], 20, 74),
    "5 bits": (MIX[5], 13, 44),
    "Q6_K": (MIX[6], 13, 36),
}


def built(name, device, dtype="bfloat16", rows=171):
    sizes = {"rows": rows, "columns": 256, "gated": True, "rounded": False}
    case = partial(ops.Matmul.case, format=BUDGETS[name][0], dtype=dtype, **sizes)
    return by_file([case], config_of(device), device)


@pytest.mark.parametrize("device", ["bmg-g21", "acm-g10"])
@pytest.mark.parametrize("name", BUDGETS)
def test_instructions_for_each_dpas(name, device):
    _, on_xe2, on_alchemist = BUDGETS[name]
    loop = gemm_loop(built(name, device)["gemm"])
    assert len(loop) / dpas_count(loop.code) <= (on_alchemist if device == "acm-g10" else on_xe2)
    assert loop.in_flight >= 512
    assert not loop.store_sizes


@pytest.mark.parametrize("name", ["fp8", "MXFP4", "IQ4_XS"])
def test_a_work_group_shares_the_expansion_in_a_long_chunk(name):
    loop = gemm_loop(built(name, "bmg-g31", rows=2048)["gemm"])
    assert len(loop) <= 8 * dpas_count(loop.code)


@pytest.mark.parametrize("name", ["MXFP4", "IQ4_XS"])
def test_a_table_in_float16_has_registers_enough(name):
    assert built(name, "bmg-g21", "float16")["gemm"].faults == []


@pytest.mark.parametrize("name", ["int4", "bf16"])
def test_the_input_is_copied_in_wide_stores(name):
    whole = built(name, "bmg-g21")["gemm_input"].whole
    assert max(whole.store_sizes) >= 512
