"""What the inner loops may cost on a B580, counted in their assembly."""

from functools import partial

import pytest
import torch

from benchmarks.xe import assembly, gguf_types
from benchmarks.xe.demands.attention import keys_and_values
from benchmarks.xe.demands.matmul import matmul_passes
from tests.support.drive import full_but
from xrun.kernels import ops
from xrun.kernels.config import XE2
from xrun.kernels.layouts.packed import Format
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.kernels.runtime.variants import choose
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.quant.formats.ggml import LAYOUTS

pytestmark = pytest.mark.gpu_build

CPU = torch.device("cpu")
FORMATS = {
    "int4": Format("int4", 128, "float16"),
    "int4 with zeros": Format("int4", 128, "float16", zeros=True),
    "fp8": Format("e4m3", 128, "bfloat16"),
    "bf16": Format("bfloat16"),
}


def built(case):
    launch, *_ = choose(case(CaseBuilder(CPU)), XE2).lower(Workspace(CPU))
    images = spirv_images(find_runtime(), [launch.kernel])
    listing = assembly.build(images[launch.kernel], "bmg-g21")
    assert listing.faults == []
    return launch, listing


def inner_loop(weight, rows, case=None):
    format = FORMATS[weight]
    case = case or partial(ops.Matmul.case, rows=rows)
    case = partial(case, format=format, rounded=format.is_integer, gated=False, dtype="bfloat16")
    (loop,) = matmul_passes(*built(case), rows, 1)
    return loop


@pytest.mark.parametrize(
    ("weight", "rows", "budget"),
    [
        *((x, *each) for x in ("int4", "int4 with zeros") for each in ((1, 16), (4, 24), (16, 30))),
        ("fp8", 16, 73),
        ("bf16", 16, 30),
    ],
)
def test_instructions_for_64_bytes_of_weights(weight, rows, budget):
    loop = inner_loop(weight, rows)
    assert loop.per_64_bytes <= budget
    assert loop.loop.unit == ("dp4a" if rows == 1 else "dpas")


@pytest.mark.parametrize(
    "name",
    full_but(("Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q2_K", "IQ3_XXS", "IQ2_S"), gguf_types.TYPES),
)
def test_ggufs_types_keep_the_budget_up_to_8_rows(name):
    loops = [each for demand in gguf_types.demands(name, "bmg-g21") for each in demand.passes]
    assert [each.loop.unit for each in loops] == ["dp4a", "dp4a", "dpas", "dpas"]
    # A type of under 4 bits has the budget of a 4-bit type for as many weights.
    share = min(LAYOUTS[name].format.bits / 4, 1)
    assert max(each.per_64_bytes for each in loops) * share < 73
    assert min(each.in_flight for each in loops) >= 512 * share


@pytest.mark.parametrize("weight", FORMATS)
@pytest.mark.parametrize("rows", [1, 16])
def test_weights_in_flight(weight, rows):
    assert inner_loop(weight, rows).in_flight >= 512


@pytest.mark.parametrize("weight", ["int4", "fp8"])
def test_experts_are_on_the_matrix_units(weight):
    assert inner_loop(weight, 16, ops.Matmul.expert_case).loop.unit == "dpas"


@pytest.mark.parametrize(("kind", "rows"), [("bfloat16", 1), ("bfloat16", 8), ("e4m3", 4)])
def test_all_drafts_share_wide_loads_of_the_cache(kind, rows):
    """The 27B's heads: six of 256 channels on each of the case's two KV heads."""
    case = partial(ops.PagedAttention.case, kind=kind, size=256, sharing=6, drafted=rows > 1)
    launch, listing = built(partial(case, ranges=((9, rows),)))
    assert launch.groups == 2 * launch.arguments["splits"]
    assert min(loop.in_flight for loop in keys_and_values(listing)) >= 256
