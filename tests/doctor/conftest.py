"""A mock machine: trees for /sys and /dev, and a torch for the child that queries the driver."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch

from xrun.doctor import machine as doctor
from xrun.kernels.queue import open_queue
from xrun.plan import hardware, survey

CHILD_TORCH = """
import os, resource, signal, time, types
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print("a driver's chatter", end="", flush=True)
open(__file__ + ".calls", "a").write("x")
properties = lambda index: types.SimpleNamespace(**dict(enumerate({})).get(index, dict()))
xpu = types.SimpleNamespace(
    device_count=lambda: {}, get_device_properties=properties, mem_get_info=str
)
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
        """`answer` is the child's count, as an expression. This process sees `devices`."""
        self.build("xpu")
        (self.root / "site").mkdir(exist_ok=True)
        (self.root / "site/torch.py").write_text(CHILD_TORCH.format(devices, answer))
        self._patch.setattr(sys, "path", [str(self.root / "site"), *sys.path])
        if devices:
            found = [SimpleNamespace(total_memory=24 << 30, **each) for each in devices]
            self._patch.setattr(torch.xpu, "device_count", lambda: len(found))
            self._patch.setattr(torch.xpu, "get_device_properties", found.__getitem__)
            self._patch.setattr(torch.xpu, "memory_reserved", lambda index: 0)
            self._patch.setattr(torch.xpu, "mem_get_info", lambda index: (20 << 30, 24 << 30))
        else:
            self._patch.setattr(torch.xpu, "device_count", lambda: pytest.fail("It would crash."))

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
    monkeypatch.setattr(doctor, "try_backend", lambda *_: {"difference": None, "warnings": []})
