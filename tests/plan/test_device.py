"""The choice of device, with torch.xpu's answers mocked."""

import pytest
import torch

from tests.doctor.mock_xpu import MockXpu
from xrun.devices.device import Device, choose_devices
from xrun.devices.survey import Survey
from xrun.errors import ModelError, UsageError

INTEGRATED = {"name": "Iris", "total_memory": 60 << 30, "is_integrated_gpu": True}
INTEGRATED |= {"reserved": 1 << 30}
CARD = {"name": "Arc", "total_memory": 12 << 30, "is_integrated_gpu": False, "free": 10 << 30}


@pytest.fixture
def gpus(monkeypatch):
    for module in ("device", "isolation"):
        monkeypatch.setattr(f"xrun.devices.{module}.survey", lambda: Survey((), (), unusable=False))

    def install(*found, host_free=64 << 30):
        host = Device(id="cpu", name="CPU", total=64 << 30, free=host_free)
        monkeypatch.setattr("xrun.devices.device._cpu", lambda: host)
        MockXpu(found).install(torch.xpu, monkeypatch)

    return install


@pytest.mark.parametrize(
    ("found", "requested", "chosen", "free"),
    [
        ([INTEGRATED, CARD], "auto", "xpu:1", 10),
        ([INTEGRATED, CARD], "xpu", "xpu:1", 10),
        ([INTEGRATED, CARD], "xpu:0", "xpu:0", 59),
        ([INTEGRATED], "auto", "xpu:0", 59),
    ],
)
def test_a_card_comes_before_an_integrated_gpu(gpus, found, requested, chosen, free):
    gpus(*found)
    device = choose_devices(requested, None)[0]
    assert (device.id, device.free) == (chosen, free << 30)


@pytest.mark.parametrize(("gpu", "budget"), [(INTEGRATED, 4), (CARD, 10)])
def test_only_an_integrated_gpu_is_held_to_the_hosts_free_memory(gpus, gpu, budget):
    gpus(gpu, host_free=4 << 30)
    assert choose_devices("auto", None)[0].budget(0.9) == budget << 30


def test_the_cpu_serves_when_asked_or_alone(gpus):
    gpus(CARD)
    assert choose_devices("cpu", None)[0].id == "cpu"
    gpus()
    assert choose_devices("auto", None)[0].id == "cpu"


def test_a_gpu_that_is_not_there(gpus):
    gpus()
    with pytest.raises(ModelError, match="XPU build"):
        choose_devices("xpu", None)[0]
    gpus(CARD)
    with pytest.raises(UsageError, match="no xpu:1"):
        choose_devices("xpu:1", None)[0]


def test_several_ranks_take_cards_only_unless_named(gpus):
    gpus(INTEGRATED, CARD, CARD)
    assert [each.id for each in choose_devices("auto", 2)] == ["xpu:1", "xpu:2"]
    assert [each.id for each in choose_devices("xpu:2,0", None)] == ["xpu:2", "xpu:0"]
    with pytest.raises(ModelError, match="3 discrete GPUs, and torch sees 2"):
        choose_devices("auto", 3)
    for requested, ranks in (("xpu:1,1", None), ("xpu:1,2", 3), ("xpu:1", 2)):
        with pytest.raises(UsageError, match="once"):
            choose_devices(requested, ranks)
