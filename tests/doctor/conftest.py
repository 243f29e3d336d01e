"""A mock machine: trees for /sys and /dev, and a torch for the child that queries the driver."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.doctor import mock_xpu
from xrun.devices import hardware, survey
from xrun.doctor import machine as doctor
from xrun.kernels.runtime.opening import open_queue

CHILD_TORCH = """
import os, resource, signal, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print("a driver's chatter", end="", flush=True)
open(__file__ + ".calls", "a").write("x")
{}
xpu = MockXpu({})
"""


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self._patch = root, monkeypatch

    def plug(self, address="0000:03:00.0", *, driver="xe", node=True, **files):
        number = 128 + len(list(self.root.glob("sys/bus/pci/devices/*")))
        (folder := self.root / "sys/bus/pci/devices" / address).mkdir(parents=True)
        usual = {"vendor": "0x8086", "class": "0x030000", "device": "0xe211"}
        for name, text in (usual | files).items():
            (folder / name).write_text(f"{text}\n")
        if driver:
            (folder / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
        if driver in ("xe", "i915"):
            (folder / f"drm/renderD{number}").mkdir(parents=True)
            if node:
                (self.root / "dev/dri").mkdir(parents=True, exist_ok=True)
                (self.root / f"dev/dri/renderD{number}").touch()

    def build(self, kind):
        for name in ("xpu", "cuda", "hip"):
            self._patch.setattr(torch.version, name, "1" if name == kind else None)

    def driver(self, answer, *devices):
        """The child evaluates `answer` first. It and this process find `devices`."""
        self.build("xpu")
        (self.root / "site").mkdir(exist_ok=True)
        source = Path(mock_xpu.__file__).read_text() + CHILD_TORCH.format(answer, devices)
        (self.root / "site/torch.py").write_text(source)
        self._patch.setattr(sys, "path", [str(self.root / "site"), *sys.path])
        if not devices:
            self._patch.setattr(torch.xpu, "device_count", lambda: pytest.fail("It would crash."))
            return None
        return mock_xpu.MockXpu(devices).install(torch.xpu, self._patch)

    @property
    def queries(self):
        calls = self.root / "site/torch.py.calls"
        return len(calls.read_text()) if calls.exists() else 0


@pytest.fixture
def machine(tmp_path, monkeypatch):
    open_queue(torch.device("cpu"))  # The real runtime starts before any variable is changed.
    before = dict(os.environ)
    for name in ("ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK", "SETVARS_COMPLETED"):
        os.environ.pop(name, None)
    monkeypatch.setattr(hardware, "ROOT", tmp_path)
    monkeypatch.setattr(survey, "cache_folder", lambda: tmp_path / "cache")
    survey.survey.cache_clear()
    yield Machine(tmp_path, monkeypatch)
    survey.survey.cache_clear()
    monkeypatch.undo()
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def no_trial(monkeypatch):
    """Spares the child that runs a kernel, which takes seconds."""
    result = {"difference": None, "torch_fault": None, "warnings": []}
    monkeypatch.setattr(doctor, "try_backend", lambda *_: dict(result))
