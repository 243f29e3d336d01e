"""Ways in which a card differs from the CPU device, each acted out on the CPU."""

import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from xrun.engine.distributed.collectives import open_process_group
from xrun.errors import XrunWarning
from xrun.kernels import ops, xpu
from xrun.kernels.config import XE, cpu_configs
from xrun.kernels.runtime.copies import pinned
from xrun.kernels.runtime.launcher import LauncherError
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.comparison import check

CPU, XPU = torch.device("cpu"), torch.device("xpu:0")


def backend_in(config):
    return SyclBackend(open_queue(CPU), config, Workspace(CPU))


@pytest.mark.filterwarnings("error")
def test_graphs_that_work_are_kept():
    (backend := backend_in(XE)).prepare([])
    assert backend.config == XE


def refuse(*arguments):
    raise LauncherError("replay", "UR_RESULT_ERROR_UNSUPPORTED_FEATURE")


@pytest.mark.parametrize(
    ("replay", "cause"), [(refuse, "UNSUPPORTED_FEATURE"), (lambda *_: None, "wrong values")]
)
def test_graphs_that_fail_are_dropped_before_the_first_prompt(monkeypatch, replay, cause):
    monkeypatch.setattr(Queue, "replay", replay)
    with pytest.warns(XrunWarning, match=f"Graphs do not work .*{cause}"):
        (backend := backend_in(XE)).prepare([])
    assert backend.config == replace(XE, as_graph=False)


def test_inputs_that_a_device_rounds_its_own_way_do_not_fail_a_right_kernel():
    tips = iter([0, 1 / 127])

    def case(build):
        op = ops.Norm.case(build)
        op.weight[0] += next(tips)
        return op

    assert check(case, backend_in(cpu_configs()[0])) is None


def test_no_tuned_config_has_work_groups_beyond_512_items():
    assert replace(XE, subgroups=16).wide_kernel("sample").group_size == 512


@pytest.mark.parametrize(
    ("setting", "checks"),
    [("", True), ("expandable_segments:False", True), ("x:1,expandable_segments: True", False)],
)
def test_pointers_into_virtual_memory_are_not_checked(monkeypatch, setting, checks):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", setting)
    own = open_queue(CPU)
    assert Queue(own.runtime, own.launcher, XPU, own.address).checks_pointers is checks


def test_oneccl_starts_silent_and_on_loopback_unless_the_user_says_otherwise(monkeypatch):
    class Xccl:
        class Options:
            global_ranks_in_group = ()

        def __init__(self, store, rank, size, options):
            self.environment = dict(os.environ)

    monkeypatch.setattr(os, "environ", {"FI_PROVIDER": "shm"})
    monkeypatch.setattr(dist, "is_xccl_available", lambda: True)
    monkeypatch.setattr(dist, "ProcessGroupXCCL", Xccl, raising=False)
    seen = open_process_group(dist.HashStore(), 0, 2, XPU).environment
    names = ("CCL_LOG_LEVEL", "CCL_KVS_IFACE", "FI_PROVIDER")
    assert [seen[name] for name in names] == ["error", "lo", "shm"]


def fail_to_pin(shape, dtype):
    raise RuntimeError("Failed to allocate pinned memory")


def pin_at_null(shape, dtype):
    """As torch 2.13 does when the driver refuses."""
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("pin", [fail_to_pin, pin_at_null])
def test_memory_that_cannot_be_pinned_is_still_memory(monkeypatch, pin):
    monkeypatch.setattr(xpu, "pinned_empty", pin)
    assert pinned((3, 2), torch.int32, XPU).fill_(7).tolist() == [[7, 7]] * 3
