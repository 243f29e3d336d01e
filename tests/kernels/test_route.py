"""Rows whose logits are not finite, which the case table cannot compare with the reference."""

import pytest
import torch

from xrun.kernels import ops
from xrun.kernels.config import XE, cpu_configs
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.case_builder import CaseBuilder

CPU = torch.device("cpu")


@pytest.mark.parametrize("config", [cpu_configs()[0], XE], ids=lambda config: config.name)
def test_a_faulty_row_has_nan_weights_and_leaves_the_sort_whole(config):
    op = ops.Route.case(CaseBuilder(CPU), held=range(21), ranges=((0, 40),))
    op.logits[1], op.logits[2, 20], op.logits[33, 4] = torch.nan, torch.nan, torch.inf
    backend = SyclBackend(open_queue(CPU), config, Workspace(CPU))
    backend.run(op)
    backend.wait()
    places = op.out.places.flatten().long()
    assert op.out.weights.isnan().all(1).nonzero().flatten().tolist() == [1, 2, 33]
    assert sorted(places.tolist()) == list(range(120))
    assert op.out.sources[places].tolist() == [pair // 3 for pair in range(120)]
