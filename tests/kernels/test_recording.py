from dataclasses import replace

import pytest
import torch

from xrun.kernels import ops
from xrun.kernels.config import XE, cpu_configs
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.op import HostCall, Op
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend

CPU = torch.device("cpu")


def backend(queue=None, **changes):
    return SyclBackend(
        queue or open_queue(CPU), replace(cpu_configs()[0], **changes), Workspace(CPU)
    )


def add(total, update):
    """An op that adds `update` to `total`."""
    out = Operand(torch.empty(1, 32))
    return ops.Norm(residual=total, update=update, weight=update[0], out=out, width=32, epsilon=1)


class Double(Op, kw_only=False):
    tensor: torch.Tensor
    reference = None

    def lower(self, config, workspace):
        yield HostCall("double", lambda: self.tensor.mul_(2))


@pytest.mark.parametrize("as_graph", [True, False])
def test_host_calls_run_in_order_between_segments(as_graph):
    total, one, runner = torch.zeros(1, 32), torch.ones(1, 32), backend(as_graph=as_graph)
    steps = [add(total, one), add(total, one), Double(total), add(total, one)]
    replay = runner.record(lambda run: [run(op) for op in steps])
    assert total.sum() == 0
    for expected in (5, 15, 35):
        replay()
        runner.wait()
        assert total.unique().tolist() == [expected]


def test_a_graph_survives_being_rebuilt():
    total, one, runner = (
        torch.zeros(1, 32),
        torch.ones(1, 32),
        SyclBackend(open_queue(CPU), XE, Workspace(CPU)),
    )
    replay = runner.record(lambda run: run(add(total, one)))
    for _ in range(4100):
        replay()
    runner.wait()
    assert total.unique().tolist() == [4100]


def test_an_undeclared_torch_op_is_refused():
    total = torch.zeros(1, 32)
    with pytest.raises(RuntimeError, match="Declare it"):
        backend().record(lambda run: run(add(total, total + 1)))


@pytest.mark.parametrize(
    "update",
    [torch.ones(1, 32).half(), torch.ones(1, 64)[:, ::2], torch.ones(1, 32, device="meta")],
)
def test_a_tensor_that_the_kernel_was_not_built_for_is_refused(update):
    with pytest.raises(TypeError, match="update is float"):
        backend().run(add(torch.zeros(1, 32), update))


def test_a_misspelled_argument_is_refused_and_not_taken_from_a_field():
    op = add(torch.zeros(1, 32), torch.ones(1, 32))
    with pytest.raises(TypeError, match=r"takes no.*epsilom"):
        op.launch(cpu_configs()[0].kernel("norm"), 1, epsilom=2.0)


def test_a_borrowed_queue_is_asked_for_at_each_call():
    own = open_queue(CPU)
    address, asked = own.launcher.cpu_queue(), []
    runner = backend(Queue(own.runtime, own.launcher, CPU, lambda: asked.append(1) or address))
    total, one = torch.zeros(1, 32), torch.ones(1, 32)
    replay = runner.record(lambda run: run(add(total, one)))
    asked.clear()
    replay()
    runner.run(add(total, one))
    runner.wait()
    assert (total.unique().tolist(), len(asked)) == ([2], 3)
