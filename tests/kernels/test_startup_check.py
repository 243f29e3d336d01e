"""Before the first prompt, each kernel of a plan runs once against its reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.support.drive import answer, prompt, start
from tests.support.oracle import reference_tokens
from xrun.errors import ModelError, XrunWarning
from xrun.kernels import ops
from xrun.kernels.config import PLAIN_CPU, XE, cpu_configs
from xrun.kernels.layouts.packed import Format
from xrun.kernels.runtime import queue, sycl_backend
from xrun.kernels.runtime.backend import kernels_of
from xrun.kernels.runtime.launcher import LauncherError
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.variants import choose
from xrun.kernels.selfcheck import case_builder as builder
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import all_cases, check

CPU, USUAL = torch.device("cpu"), cpu_configs()[0]
INT4 = {"format": Format("int4", 32, "float16"), "rounded": True, "gated": False}
PROMPT_ATTENTION = partial(
    ops.PagedAttention.case, kind="bfloat16", size=64, sharing=1, ranges=builder.PROMPT
)


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Gives backends that have the compiled kernels, but know of no check."""
    shared = open_queue(CPU)
    monkeypatch.setattr(queue, "cache_folder", lambda: tmp_path)
    return lambda config=USUAL, dtype="float32": sycl_backend.SyclBackend(
        queue.Queue(shared.runtime, shared.launcher, CPU, shared.address),
        config,
        Workspace(CPU, dtype=dtype),
    )


def prepare(backend, *cases):
    backend.prepare([lambda run: [run(case(CaseBuilder(CPU))) for case in cases]])


def test_the_result_is_cached(tiny, fresh, monkeypatch):
    checked, check = [], sycl_backend.check
    monkeypatch.setattr(sycl_backend, "check", lambda *args: checked.append(1) or check(*args))
    start(tiny("llama"), using=fresh())
    first = len(checked)
    start(tiny("llama"), using=fresh())
    assert len(checked) == first >= 9


def test_a_wrong_kernel_stops_the_load_each_time(tiny, fresh, monkeypatch):
    lower = ops.Norm.lower
    monkeypatch.setattr(ops.Norm, "lower", lambda op, *args: lower(replace(op, epsilon=1), *args))
    for _ in range(2):
        with pytest.raises(ModelError, match=r"(?s)Kernel norm.* is wrong on .*backend torch"):
            start(tiny("llama"), using=fresh())


def test_a_wrong_op_gives_way_to_its_cautious_config_alone(tiny, fresh, monkeypatch):
    lower, backend, folder = ops.Norm.lower, fresh(), tiny("llama")

    def lower_wrongly(op, config, workspace):
        return lower(op if config == PLAIN_CPU else replace(op, epsilon=1), config, workspace)

    monkeypatch.setattr(ops.Norm, "lower", lower_wrongly)
    with pytest.warns(XrunWarning, match=r"(?s)Kernel norm.* is wrong.*Using norm \(plain, cpu\)"):
        engine = start(folder, using=backend)
    assert backend.refused == {f"norm (plain, {USUAL.name})"}
    assert answer(engine, prompt(9), 9) == reference_tokens(folder, prompt(9), 9)


@pytest.mark.parametrize("rows", [*range(1, USUAL.rows + 1), "routed"])
def test_a_fault_in_one_body_of_a_matmul_is_found(fresh, monkeypatch, rows):
    """The plan shows the check a plain matmul of one row and a routed one."""
    submit = queue.Queue.submit

    def submit_wrongly(self, launch, segment=None):
        given = launch.arguments
        is_fast = launch.kernel.file == "cpu_matmul" and launch.kernel.simd == USUAL.simd
        if is_fast and rows == (given["rows"] if given["runs"] is None else "routed"):
            launch = launch._replace(arguments=given | {"group_blocks": 2})
        submit(self, launch, segment)

    monkeypatch.setattr(queue.Queue, "submit", submit_wrongly)
    with pytest.warns(XrunWarning, match=r"(?s)matmul \(dp4a.* is wrong.*Using matmul \(plain"):
        prepare(
            fresh(),
            partial(ops.Matmul.expert_case, **INT4),
            partial(ops.Matmul.case, **INT4, rows=1),
        )


def test_a_driver_that_cannot_build_dp4a_loses_only_that(fresh, monkeypatch):
    load = queue.Queue._load_image

    def old_driver(self, function, kernel, image):
        if b"dot_4x8packed" in image:
            raise LauncherError(function, "undefined reference to dot_4x8packed_us_int")
        load(self, function, kernel, image)

    monkeypatch.setattr(queue.Queue, "_load_image", old_driver)
    monkeypatch.setattr(queue.Queue, "_load_native", lambda self, x: x in self._loaded)
    backend, case = fresh(XE), partial(ops.Matmul.case, **INT4, rows=3)
    with pytest.warns(XrunWarning, match=r"(?s)undefined reference.*Using matmul \(plain, xe\)"):
        prepare(backend, ops.Norm.case, case)
    assert (backend.refused, backend.config) == ({"matmul (dp4a, xe)"}, XE)
    assert check(case, backend) is None


@pytest.mark.parametrize(
    ("module", "name", "case"),
    [
        (torch, "mm", partial(ops.Matmul.case, **INT4, rows=67)),
        (F, "scaled_dot_product_attention", PROMPT_ATTENTION),
    ],
)
def test_what_torch_refuses_gives_way_to_our_own_kernel(fresh, monkeypatch, module, name, case):
    def no_primitive(*arguments, **options):
        raise RuntimeError("OpenCL device not found")

    prepare(fresh(XE), case)  # An earlier run's success is no proof, since a package may go.
    monkeypatch.setattr(module, name, no_primitive)
    with pytest.warns(XrunWarning, match=r"(?s)OpenCL device not found.*intel-opencl-icd"):
        prepare(backend := fresh(XE), case)
    assert (len(backend.refused), backend.config) == (1, XE)
    # Without torch's matmul, layers write no 16-bit input for it.
    assert backend.workspace.torch_rows == (0 if name == "mm" else XE.torch_rows)
    assert backend.choose(case(CaseBuilder(CPU))).config == XE
    assert check(case, backend) is None


def test_prefill_attention_gives_torch_the_mask_that_onednn_fuses(fresh, monkeypatch):
    masks, attend = [], F.scaled_dot_product_attention
    spy = lambda *given, **named: masks.append(given[3]) or attend(*given, **named)  # noqa: E731
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    assert check(PROMPT_ATTENTION, fresh(XE)) is None
    assert [mask.dim() for mask in masks] == [4]


@pytest.mark.parametrize("config", [USUAL, XE], ids=lambda config: config.name)
def test_an_ops_cases_run_the_ops_own_kernels(config):
    def kernels(op):
        return kernels_of(choose(op, config).lower(Workspace(CPU)))

    for name, case in all_cases().items():
        op = case(CaseBuilder(CPU))
        for alike in list(choose(op, config).variant.cases())[:: config.rows]:
            assert kernels(alike(CaseBuilder(CPU))) == kernels(op), name
