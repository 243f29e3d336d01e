"""The choice of device, with torch.xpu's answers mocked."""

from types import SimpleNamespace

import pytest
import torch

from xrun.errors import ModelError, UsageError
from xrun.plan.device import choose_devices
from xrun.plan.survey import Survey

INTEGRATED = SimpleNamespace(name="Iris", total_memory=60 << 30, is_integrated_gpu=True)
CARD = SimpleNamespace(name="Arc", total_memory=12 << 30, is_integrated_gpu=False)


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr("xrun.plan.device.survey", lambda: Survey((), (), unusable=False))

    def install(*found):
        def free_memory(index):
            if found[index].is_integrated_gpu:
                raise RuntimeError("The device doesn't support querying the available free memory")
            return 10 << 30, 12 << 30

        monkeypatch.setattr(torch.xpu, "device_count", lambda: len(found))
        monkeypatch.setattr(torch.xpu, "get_device_properties", found.__getitem__)
        monkeypatch.setattr(torch.xpu, "memory_reserved", lambda index: 1 << 30)
        monkeypatch.setattr(torch.xpu, "mem_get_info", free_memory)

    return install


@pytest.mark.parametrize(
    ("found", "wish", "chosen", "free"),
    [
        ([INTEGRATED, CARD], "auto", "xpu:1", 10),
        ([INTEGRATED, CARD], "xpu", "xpu:1", 10),
        ([INTEGRATED, CARD], "xpu:0", "xpu:0", 59),
        ([INTEGRATED], "auto", "xpu:0", 59),
    ],
)
def test_a_card_comes_before_an_integrated_gpu(gpus, found, wish, chosen, free):
    gpus(*found)
    device = choose_devices(wish, None)[0]
    assert (device.id, device.free) == (chosen, free << 30)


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
    for wish, ranks in (("xpu:1,1", None), ("xpu:1,2", 3), ("xpu:1", 2)):
        with pytest.raises(UsageError, match="once"):
            choose_devices(wish, ranks)
