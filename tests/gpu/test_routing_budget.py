"""What routing and sampling cost the 35B-A3B, as the report estimates them in its poor case.

A layer has two norms, and one of them also sums the experts' results.
"""

import pytest

from benchmarks.xe.lines import lines_of
from benchmarks.xe.loads import CHUNK, Setup, Work, trace
from benchmarks.xe.models import MODELS
from xrun.kernels import ops

pytestmark = pytest.mark.gpu_build

MODEL, LAYERS = "35B-A3B", 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODELS[MODEL].write(tmp_path_factory.mktemp("model"), num_hidden_layers=LAYERS)


@pytest.mark.parametrize(
    ("work", "budgets"),
    [
        (Work(MODEL, "decode", 2048), {ops.Route: 6.5, ops.Norm: 15, ops.Sample: 100}),
        (Work(MODEL, "streams-16", 512, Setup(sequences=16)), {ops.Route: 15, ops.Norm: 15}),
        (Work(MODEL, "prefill", 0, prompt_rows=CHUNK), {ops.Route: 150, ops.Norm: 550}),
    ],
    ids=["decode", "streams-16", "prefill"],
)
def test_microseconds_of_each_op(model, work, budgets):
    step = trace(model, "int4", work)
    # Only these ops' kernels have to be built.
    step.stages[0] = [traced for traced in step if type(traced.op) in budgets]
    lines = lines_of(step, work.context, "bmg-g21")
    for kind, budget in budgets.items():
        seconds = sum(line.seconds("poor") for line in lines if isinstance(line.op, kind))
        assert 4 < 1e6 * seconds / (1 if kind is ops.Sample else LAYERS) < budget
