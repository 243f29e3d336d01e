"""Which GPU a run takes, and how much of it, by the real driver's answers."""

import pytest

import xrun
from tests.driver.cards import all_cards
from tests.driver.machine import STUB_CARDS
from xrun.devices import device
from xrun.devices.device import CARDS, GPU_RESERVE, Device, choose_devices, imagine_devices
from xrun.errors import ModelError, UsageError
from xrun.plan.paging import LARGEST_TENSOR

pytestmark = pytest.mark.driver
MIB = 1 << 20


@pytest.mark.parametrize("name", CARDS)
def test_a_plan_for_a_named_card_is_the_one_that_the_card_gets(machine, name):
    machine.plug(name)
    (real,), (imagined,) = choose_devices("auto", None), imagine_devices(name, None)
    assert device.recognize(real.name) == CARDS[name]
    assert (real.total // MIB, real.dpas_lanes) == (imagined.total // MIB, imagined.dpas_lanes)
    assert real.budget(0.9) // MIB == pytest.approx(imagined.budget(0.9) // MIB, abs=1)


def test_beside_a_desktop_a_plan_leaves_the_reserve_free(machine):
    machine.plug("b580", taken_mib=2000)
    (chosen,) = choose_devices("auto", None)
    assert chosen.free == all_cards()[0].free_bytes() <= (STUB_CARDS["b580"].mebibytes - 2000) * MIB
    assert chosen.budget(0.9) == chosen.budget(1) == chosen.free - GPU_RESERVE


def test_a_card_that_is_full_is_refused_by_the_plan(machine, trained):
    machine.plug("b580", taken_mib=11_500)
    with pytest.raises(ModelError, match=r"(?s)of its 11\.93 GiB is free.*closing other") as caught:
        xrun.make_plan(trained.folder)
    assert "-tp" not in caught.value.args[0]


def test_an_a770_holds_the_largest_tensor_and_little_more(machine):
    machine.plug("a770")
    (card,) = all_cards()
    assert LARGEST_TENSOR % (2 * MIB) == 0  # torch would round it up.
    assert card.allocate(LARGEST_TENSOR)
    assert not card.allocate(LARGEST_TENSOR + 2 * MIB)


@pytest.mark.parametrize("requested", ["auto", "xpu", "xpu:0"])
def test_a_card_comes_before_an_integrated_gpu(machine, requested):
    machine.plug("lnl")
    machine.plug("b580")
    (chosen,) = choose_devices(requested, None)
    assert (chosen.name, chosen.warnings) == ("Intel(R) Arc(TM) B580 Graphics", ())


@pytest.mark.parametrize(("name", "is_held"), [("lnl", True), ("b580", False)])
def test_only_an_integrated_gpu_is_held_to_the_hosts_free_memory(
    machine, monkeypatch, name, is_held
):
    machine.plug(name)
    host = Device(id="cpu", name="CPU", total=64 << 30, free=2 << 30)
    monkeypatch.setattr(device, "_cpu", lambda: host)
    (chosen,) = choose_devices("auto", None)
    assert (chosen.id, chosen.dpas_lanes, chosen.is_integrated) == ("xpu:0", 16, is_held)
    assert (chosen.free == host.free) == is_held


def test_the_cpu_serves_when_asked(machine):
    machine.plug()
    assert choose_devices("cpu", None)[0].id == "cpu"
    with pytest.raises(UsageError, match="no xpu:1"):
        choose_devices("xpu:1", None)


def test_the_cpu_serves_when_alone(machine):
    assert choose_devices("auto", None)[0].id == "cpu"
    with pytest.raises(ModelError, match="sees none"):
        choose_devices("xpu", None)


def test_several_ranks_take_cards(machine):
    for name in ("lnl", "b70", "b580"):
        machine.plug(name)
    assert [each.id for each in choose_devices("auto", 2)] == ["xpu:0", "xpu:1"]
    named = choose_devices("xpu:1,0", None)
    assert [device.recognize(each.name).name for each in named] == ["Arc B580", "Arc Pro B70"]
    with pytest.raises(ModelError, match="3 discrete GPUs, and torch sees 2"):
        choose_devices("auto", 3)
    for requested, ranks in (("xpu:1,1", None), ("xpu:0,1", 3), ("xpu:1", 2)):
        with pytest.raises(UsageError, match="once"):
            choose_devices(requested, ranks)
