"""What routing and sampling cost the 35B-A3B, as the report reckons them in its poor case."""

import pytest

from benchmarks.xe import report
from benchmarks.xe.models import MODELS
from xrun.kernels import ops

pytestmark = pytest.mark.gpu_build

LAYERS = 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODELS["35B-A3B"].write(tmp_path_factory.mktemp("model"), num_hidden_layers=LAYERS)


@pytest.mark.parametrize(
    ("name", "budgets"),
    [
        ("decode", {ops.Route: 6.5, ops.Combine: 6, ops.Sample: 100}),
        ("16 sequences", {ops.Route: 15, ops.Combine: 8}),
        ("prefill", {ops.Route: 150, ops.Combine: 320}),
    ],
)
def test_microseconds_of_each_op(model, name, budgets):
    (work,) = (each for each in report.WORKS if each.name == name)
    step = report.trace(model, "int4", work)
    for kind, budget in budgets.items():
        own = [(op, item) for op, item in step if isinstance(op, kind)]
        seconds = sum(x.seconds("poor") for x in report.lines_of(own, work.context, "bmg-g21"))
        assert 4 < 1e6 * seconds / (1 if kind is ops.Sample else LAYERS) < budget
