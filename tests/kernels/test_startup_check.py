"""Before the first prompt, each kernel of a plan runs once against its twin."""

from dataclasses import replace

import pytest
import torch

from tests.drive import answer, prompt, start
from tests.oracle import reference_tokens
from xrun.errors import ModelError, XrunWarning
from xrun.kernels import ops, queue, sycl_backend
from xrun.kernels.backend import kernels_of
from xrun.kernels.case_table import all_cases, case_like
from xrun.kernels.checking import Stage
from xrun.kernels.memory import Workspace
from xrun.kernels.shape import PLAIN_CPU, XE, cpu_shapes

CPU = torch.device("cpu")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Gives backends that have the compiled kernels, but know of no check."""
    shared, usual = queue.open_queue(CPU), queue.entry_path

    def entry_path(kernel, suffix, *facts):
        path = usual(kernel, suffix, *facts)
        return tmp_path / path.name if suffix == "checked" else path

    monkeypatch.setattr(queue, "entry_path", entry_path)
    return lambda: sycl_backend.SyclBackend(
        queue.Queue(shared.runtime, shared.launcher, CPU, shared.address),
        cpu_shapes()[0],
        Workspace(CPU),
    )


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
        with pytest.raises(ModelError, match=r"(?s)Kernel norm.* is wrong on .*--backend torch"):
            start(tiny("llama"), using=fresh())


def test_a_wrong_shape_gives_way_to_a_cautious_one(tiny, fresh, monkeypatch):
    lower, backend, folder = ops.Norm.lower, fresh(), tiny("llama")

    def lower_wrongly(op, shape, workspace):
        return lower(op if shape == PLAIN_CPU else replace(op, epsilon=1), shape, workspace)

    monkeypatch.setattr(ops.Norm, "lower", lower_wrongly)
    with pytest.warns(XrunWarning, match=r"(?s)Kernel norm.* is wrong.*cautious"):
        engine = start(folder, using=backend)
    assert answer(engine, prompt(9), 9) == reference_tokens(folder, prompt(9), 9)


@pytest.mark.parametrize("shape", [cpu_shapes()[0], XE], ids=lambda shape: shape.name)
def test_an_ops_case_runs_the_ops_own_kernels(shape):
    for name, case in all_cases().items():
        op = case(Stage(CPU))
        own, checked = (
            kernels_of(each.lower(shape, Workspace(CPU)))
            for each in (op, case_like(op)(Stage(CPU)))
        )
        assert own == checked, name
