"""With several cards, a process sees only its own, and plans number them as the user does."""

import os
import subprocess
import sys

import pytest
import torch

import xrun
from tests.driver.cards import all_cards
from tests.driver.log import StubLog
from tests.driver.machine import FIRST_CARD_BUS
from xrun.devices import device
from xrun.devices.device import Device, choose_devices
from xrun.devices.isolation import isolating_variables, torch_device
from xrun.engine.distributed import rank_group
from xrun.errors import UsageError
from xrun.host import run_as_command
from xrun.kernels import xpu

pytestmark = pytest.mark.driver
MASK, SELECTOR, ISOLATE = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "XRUN_ISOLATE_CARDS"
LETTERS = "abcd"


@pytest.fixture
def cards(machine):
    """B60s that go by letters, and have 10 GiB free, then 11, 12 and 13."""

    def plug(count, is_command=True, **variables):
        for number in range(count):
            machine.plug("b60", taken_mib=(13 - number) << 10)
        os.environ.update(variables)
        if is_command:
            run_as_command()

    return plug


def seen():
    return "".join(LETTERS[card.bus - FIRST_CARD_BUS] for card in all_cards())


@pytest.mark.parametrize(
    ("count", "variables", "asked", "card"),
    [
        (2, {}, "auto", "a"),
        (2, {}, "xpu:1", "b"),
        (2, {SELECTOR: "level_zero:1"}, "auto", "b"),
        (3, {MASK: "2,0"}, "xpu:1", "c"),
        (3, {SELECTOR: "level_zero:1,2"}, "xpu:0", "b"),
        (4, {MASK: "0,2,3", SELECTOR: "level_zero:1,2;opencl:cpu"}, "xpu:1", "d"),
    ],
)
def test_one_rank_starts_on_its_card_alone(cards, *, count, variables, asked, card):
    cards(count, **variables)
    (chosen,) = choose_devices(asked, None)
    assert seen() == card
    assert (chosen.id, chosen.warnings) == (asked.replace("auto", "xpu:0"), ())
    assert (chosen.free >> 30, chosen.is_mirrored) == (10 + LETTERS.index(card), False)
    assert torch_device(chosen.id) == torch.device("xpu:0")
    assert {name: os.environ[name] for name in (MASK, SELECTOR) if name in os.environ} == variables


def test_an_integrated_gpu_that_torch_leaves_out_does_not_shift_the_numbers(machine, cards):
    cards(2)
    machine.plug("lnl")
    choose_devices("xpu:1", None)
    assert seen() == "b"


@pytest.mark.parametrize(("isolate", "is_mirrored"), [("", False), ("0", True)])
def test_only_a_card_beside_another_has_its_memory_exported(cards, isolate, is_mirrored):
    cards(2, **{ISOLATE: isolate})
    (chosen,) = choose_devices("xpu:1", None)
    card, log = all_cards()[torch_device(chosen.id).index], StubLog()
    log.exported_bytes()
    assert card.allocate(1 << 30)
    assert (card.bus, chosen.is_mirrored) == (FIRST_CARD_BUS + 1, is_mirrored)
    assert log.exported_bytes() == (1 << 30 if is_mirrored else 0)


def test_a_program_that_imports_xrun_keeps_all_its_cards(cards):
    cards(2, is_command=False)
    assert [choose_devices(x, None)[0].id for x in ("xpu:0", "xpu:1")] == ["xpu:0", "xpu:1"]
    assert seen() == "ab"


def test_the_next_start_asks_no_child(cards, queries):
    cards(2)
    program = "import xrun.host, xrun.devices.device as d\n"
    program += "xrun.host.run_as_command(); d.choose_devices('xpu:1', None)"
    subprocess.run([sys.executable, "-c", program], check=True)
    choose_devices("xpu:1", None)
    assert (seen(), queries) == ("b", [])


@pytest.mark.parametrize("start", [xpu.init, all_cards])
def test_a_process_whose_driver_has_started_uses_the_right_card(cards, start):
    cards(2)
    start()
    (chosen,) = choose_devices("xpu:1", None)
    assert (seen(), chosen.free >> 30, chosen.is_mirrored) == ("ab", 11, True)
    assert [torch_device(f"xpu:{n}").index for n in (0, 1)] == [0, 1]


def test_a_second_model_shares_the_card_or_is_refused(trained, cards, monkeypatch):
    def opened(plan, device):
        raise LookupError(plan.device, plan.devices, str(device))

    cards(2)
    monkeypatch.setattr(rank_group, "open_backend", opened)
    for asked in ("xpu:1", "auto"):
        with pytest.raises(LookupError) as caught:
            xrun.load(trained.folder, device=asked)
        assert caught.value.args == ("xpu:1", ("xpu:1",), "xpu:0")
    assert xrun.make_plan(trained.folder, device="xpu:0").memory.available >> 30 == 9
    with pytest.raises(UsageError, match=f"(?s)cannot use xpu:0.*unset {ISOLATE}"):
        xrun.load(trained.folder, device="xpu:0")


@pytest.mark.parametrize(
    ("isolate", "own", "masks"), [("", "acd", [None] * 3), ("1", "c", ["2", "3", "0"])]
)
def test_ranks_are_isolated_on_request(cards, isolate, own, masks):
    cards(4, **{MASK: "0,2,3", ISOLATE: isolate})
    devices = choose_devices("xpu:1,2,0", None)
    assert (seen(), [each.free >> 30 for each in devices]) == (own, [12, 13, 10])
    assert [isolating_variables(each.id, 3).get(MASK) for each in devices] == masks


def test_under_torchrun_a_rank_takes_its_own_card(cards):
    cards(2, **{ISOLATE: "1"}, TORCHELASTIC_RUN_ID="x", WORLD_SIZE="2", RANK="1")
    choose_devices("auto", 2)
    assert (seen(), torch_device("xpu:1").index) == ("b", 0)


@pytest.mark.parametrize("isolate", ["", "1"])
def test_plans_that_host_memory_could_not_mirror_bring_a_warning(
    trained, cards, monkeypatch, isolate
):
    def plan(free):
        monkeypatch.setattr(device, "_cpu", lambda: Device(id="cpu", name="", total=0, free=free))
        return xrun.make_plan(trained.folder, tensor_parallel_size=2)

    cards(2, **{ISOLATE: isolate})
    both = 2 * plan(1 << 40).memory.total
    (always,) = plan(both).warnings
    assert "use that card alone" in always  # The model is too small to gain from a second card.
    added = set(plan(both - 1).warnings) - {always}
    assert [f"{ISOLATE}=1" in each for each in added] == [True] * (not isolate)


def test_an_unknown_choice_is_refused(cards):
    cards(2, **{ISOLATE: "yes"})
    with pytest.raises(UsageError, match="cannot be 'yes'"):
        choose_devices("auto", None)
