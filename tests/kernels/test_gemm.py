"""The GEMM, held to a tolerance that its case table cannot have, as it rounds random inputs."""

from functools import partial

import pytest
import torch

from tests.support.drive import full_but
from xrun.kernels import ops
from xrun.kernels.config import ALCHEMIST, EMULATED_ALCHEMIST, EMULATED_XE2, XE2
from xrun.kernels.layouts.packed import Format
from xrun.kernels.ops.gemm import GEMM_ROWS, rounding_blocks
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.variants import choose
from xrun.kernels.selfcheck.case_builder import GGUF_FORMATS, CaseBuilder

INT4 = Format("int4", 128, "float16")
FORMATS = {
    "int4": INT4,
    "zeros": Format("int4", 192, "bfloat16", zeros=True),
    "int8": Format("int8", 64, "float16"),
    "int5": Format("int5", 128, "float16"),
    "Q4_K": GGUF_FORMATS[0],
    "Q6_K": GGUF_FORMATS[2],
    "fp8": Format("e4m3", 128, "bfloat16"),
}
case = partial(ops.Matmul.case, rounded=False, gated=False, prefill=False, dtype="float16")


def product(op, config):
    backend = SyclBackend(open_queue(CPU), config, Workspace(CPU))
    assert backend.choose(op).variant.name == "gemm"
    backend.run(op)
    backend.wait()
    return op.out.values.double()


def exact_product(op):
    return op.x.values.double() @ op.weight.dequantize().double().T + op.bias.double()


@pytest.mark.parametrize("config", [EMULATED_XE2, EMULATED_ALCHEMIST], ids=lambda x: x.name)
@pytest.mark.parametrize("name", full_but(["int4"], FORMATS))
def test_an_input_that_needs_no_rounding_gives_the_exact_product(name, config):
    op = case(CaseBuilder(CPU), FORMATS[name], rows=GEMM_ROWS, columns=768)
    chance = torch.Generator().manual_seed(1)
    codes = torch.randint(-127, 128, (GEMM_ROWS, 12, 64), generator=chance)
    codes[..., ::32] = 127
    scales = 2.0 ** torch.randint(-6, 1, (GEMM_ROWS, 12, 1), generator=chance)
    op.x.values.copy_((codes * scales).flatten(1))
    op.x.values[3] = 0
    expected = exact_product(op)
    assert (product(op, config) - expected).abs().max() < 1e-3 * expected.abs().max()


def test_an_outlier_coarsens_only_its_own_64_columns():
    op = case(CaseBuilder(CPU), INT4, rows=GEMM_ROWS, columns=768)
    op.x.values[:, :64] = 0
    op.x.values[:, 5] = 127
    expected = exact_product(op)
    # With a scale of 1 for columns 64 to 127, the error would be about 0.1.
    assert (product(op, EMULATED_XE2) - expected).std() < 0.02


@pytest.mark.parametrize(
    ("format", "more", "on_xe2", "on_alchemist"),
    [
        (INT4, {}, 2, 2),
        (INT4, {"is_head": True}, 0, 0),
        (Format("int4", 32, "float16"), {}, 0, 1),
        (Format("int8", 64, "float16", zeros=True), {}, 0, 0),
        (GGUF_FORMATS[0], {}, 0, 0),
        (Format("bfloat16"), {}, 0, 0),
    ],
)
def test_the_blocks_that_share_an_inputs_scale(format, more, on_xe2, on_alchemist):
    op = case(CaseBuilder(CPU), format, rows=GEMM_ROWS, columns=768, **more)
    assert [rounding_blocks(op, x) for x in (XE2, ALCHEMIST)] == [on_xe2, on_alchemist]


@pytest.mark.parametrize(
    ("rows", "dtype", "variant"),
    [(16, "float16", "dpas"), (17, "float16", "gemm"), (300, "float32", "plain")],
)
def test_the_gemm_starts_at_17_rows_and_never_serves_float32(rows, dtype, variant):
    op = case(CaseBuilder(CPU), INT4, rows=rows, dtype=dtype, rounded=dtype != "float32")
    assert choose(op, XE2).variant.name == variant
