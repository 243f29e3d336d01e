"""A machine's /sys and /dev, beside a torch that cannot use a GPU."""

import os

import pytest
import torch

from tests.driver.machine import Machine
from xrun.devices import survey
from xrun.doctor import machine as doctor
from xrun.kernels.runtime.opening import open_queue


@pytest.fixture
def machine(tmp_path):
    open_queue(torch.device("cpu"))  # The real runtime starts before any variable is changed.
    before = dict(os.environ)
    for name in ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK", "SETVARS_COMPLETED"):
        os.environ.pop(name, None)
    os.environ["XRUN_SYSROOT"] = str(tmp_path)
    survey.survey.cache_clear()
    yield Machine(tmp_path)
    survey.survey.cache_clear()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def torch_build(monkeypatch):
    """`torch_build("cuda")` makes torch say that it is that build, and None the CPU's."""

    def pretend(kind):
        for name in ("xpu", "cuda", "hip"):
            monkeypatch.setattr(torch.version, name, "1" if name == kind else None)

    return pretend


@pytest.fixture
def no_trial(monkeypatch):
    """Spares the child that runs a kernel, which takes seconds."""
    result = {"difference": None, "torch_fault": None, "warnings": []}
    monkeypatch.setattr(doctor, "try_backend", lambda *_: dict(result))
