"""Each kernel equals its reference, in every config that this CPU can run.

All tensors end at a closed page. The strict configs also run their sub-groups in reverse order, and
spoil any block load that a GPU leaves undefined. test_strict.py shows that each of these can fail.
"""

import re
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch

from tests.kernels.fence import check_fenced
from xrun.kernels import ops
from xrun.kernels.config import CAUTIOUS_XE, EMULATED_ALCHEMIST, EMULATED_XE2, XE, cpu_configs
from xrun.kernels.layouts.packed import Format
from xrun.kernels.runtime import kernel as source
from xrun.kernels.runtime.backend import kernels_of
from xrun.kernels.runtime.compiler import spirv_images
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.variants import choose
from xrun.kernels.selfcheck.case_builder import GGUF_FORMATS, CaseBuilder
from xrun.kernels.selfcheck.comparison import all_cases, check, label

CPU = torch.device("cpu")
# On a GPU these keep sums in registers over several chunks: with two teams, and with two turns.
LONG = partial(ops.PagedAttention.case, most_splits=2)
LONG_CASES = (
    partial(LONG, kind="float16", size=128, sharing=7, ranges=((300, 19), (700, 6))),
    partial(LONG, kind="e4m3", size=208, sharing=2, ranges=((700, 1), (3, 1))),
)
CASES = all_cases() | {label(case): case for case in LONG_CASES}
GPU_CONFIGS = (XE, EMULATED_XE2, EMULATED_ALCHEMIST, CAUTIOUS_XE)
STRICT = [replace(x, name=f"{x.name}-strict", strict=True) for x in GPU_CONFIGS]
STRICT_XE, STRICT_XE2, STRICT_ALCHEMIST, _ = STRICT
CONFIGS = [*cpu_configs(), *GPU_CONFIGS, *STRICT]
# Building a kernel costs far more than running it: up to half a minute for a GPU's integer matmul.
# So `make test` builds each kernel file and each feature once, by these patterns of labels, and
# `make test-full` runs every case in every config.
SMALL_OPS = r"^(?!matmul|embed|pagedattention|quantize|rotary|activate|delta|route|selectpath)"
ONE_OF_EACH = (
    SMALL_OPS,
    r"^activate.*Silu|^route normalize|^selectpath.*bfloat16|^delta key_size=128",
    r"^rotary kind=(e4m3|int4 size=128)",
    r"^(embed|quantize) format=(int4 group 96|int5 group 256)",
)
GGUF = "|".join(f"format={each}( [a-z]+=|$)" for each in GGUF_FORMATS)
USUAL = {
    # The other CPU configs differ from the first only in their byte products.
    **dict.fromkeys(cpu_configs(), (r"int(4 group 32|8 group 128) rounded=True.*gated=False",)),
    CONFIGS[0]: (
        rf"^(?!.*({GGUF}))|int5 group 256",
        r"^matmul.*(int6|nl4 group 256)(?!.*(rounded=False|rows=67))",
        r"^embed format=(iq|int[23]|e2m1)",
        r"^matmul format=(iq3_s|iq2_s|iq1_m|int2 group 64|int3|e2m1 group 704).*rows=19",
    ),
    XE: (
        *ONE_OF_EACH,
        r"^pagedattention.*(sharing=7 ranges=(5x1|1x67)|size=208|sinks|size=80)",
        r"^matmul\S* format=bfloat16 .*(gated=False|rows=67)",
        r"^matmul format=(int4 group 32 rounded=True|fp8 e4m3).*gated=False rows=\d+$",
    ),
    EMULATED_XE2: (
        r"^pagedattention dtype=float16.*(size=72|kind=int)",
        r"^delta ranges.*size=128 .*bfloat16",
        r"^matmul format=(bfloat16|fp8 e4m3|int4 group 96.*rounded=True).*gated=False rows=(3|19)$",
        r"^matmul.expert_case format=int4 group 32 rounded=True.*gated=True",
        r"^matmul format=nl4 group 256.*rounded=True rows=19",
        r"^matmul format=int4 group 128 .*rows=171",
    ),
    STRICT_XE: (
        *ONE_OF_EACH,
        r"^pagedattention.*(sharing=7 ranges=\dx(19|67)|sparse)",
        r"^matmul format=bfloat16 rounded=False dtype=\w+ gated=False(?!.*columns)",
    ),
    STRICT_XE2: (
        r"^pagedattention dtype=float16.*(size=72|sparse)",
        r"^delta ranges.*size=128 .*bfloat16",
        r"^matmul format=int5 group 256.*gated=False.*rounded=True rows=19",
        r"^matmul.expert_case format=int4 group 192.*gated=True",
        r"^matmul format=nl4.*rows=963",
        r"^matmul format=iq2_xs .*rows=19",
    ),
    STRICT_ALCHEMIST: (
        r"^pagedattention dtype=float16.*size=72",
        r"^matmul format=(int4 group 128|e2m1).*rows=(17|19)\b",
    ),
}


def is_usual(config, name):
    return any(re.search(pattern, name) for pattern in USUAL.get(config, ()))


@cache
def compile_together(config, usual):
    backend = SyclBackend(open_queue(CPU), config, Workspace(CPU))
    ops = (
        case(CaseBuilder(CPU)) for name, case in CASES.items() if is_usual(config, name) == usual
    )
    spirv_images(
        backend.queue.runtime,
        kernels_of(x for op in ops for x in backend.choose(op).lower(backend.workspace)),
    )


@pytest.mark.parametrize(
    ("config", "name"),
    [
        pytest.param(x, y, id=f"{x.name}-{y}", marks=() if is_usual(x, y) else pytest.mark.full)
        for x in CONFIGS
        for y in CASES
    ],
)
def test_kernel_equals_reference(config, name):
    compile_together(config, is_usual(config, name))
    assert check_fenced(CASES[name], config) is None


def test_ci_runs_every_kernel_file_in_both_orders():
    def files(*configs):
        usual = ((x, CASES[name]) for x in configs for name in CASES if is_usual(x, name))
        choices = (choose(case(CaseBuilder(CPU)), config) for config, case in usual)
        return {x.file for choice in choices for x in kernels_of(choice.lower(Workspace(CPU)))}

    every = {path.stem for path in (Path(source.__file__).parents[1] / "sycl").glob("*.cpp")}
    for_cpus = {"tiled_attention", "cpu_matmul", "cpu_matmul_input"}
    assert files(CONFIGS[0]) > for_cpus
    assert files(STRICT_XE, STRICT_XE2) == every - for_cpus
    assert files(XE, EMULATED_XE2) == every - for_cpus


class Meddling(SyclBackend):
    def __init__(self, meddle):
        super().__init__(open_queue(CPU), CONFIGS[0], Workspace(CPU))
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
