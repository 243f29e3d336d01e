"""With several cards, a process sees only its own, and plans number them as the user does."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import xrun
from xrun.devices import device, survey
from xrun.devices.device import Device, choose_devices
from xrun.devices.isolation import torch_device
from xrun.doctor import trials
from xrun.engine import rank_group
from xrun.errors import UsageError
from xrun.ranks.processes import WorkerProcesses

MASK, SELECTOR, ISOLATE = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "XRUN_ISOLATE_CARDS"


@pytest.fixture
def cards(machine, monkeypatch):
    """Alike but for their UUIDs, which are letters, and their free memory: 10 GiB, 11, 12."""
    monkeypatch.setattr("xrun.host._is_command", True)

    def plug(letters, **variables):
        gpus = [
            {"name": "Arc", "uuid": x, "is_integrated_gpu": False, "free": (10 + n) << 30}
            | {"unlisted": x == "-"}
            for n, x in enumerate(letters)
        ]
        for number, letter in enumerate(letters):
            machine.plug("0000:00:02.0" if letter == "-" else f"0000:0{number + 3}:00.0")
        os.environ.update(variables)
        return machine.driver("None", *gpus)

    return plug


def seen(xpu):
    return "".join(gpu["uuid"] for gpu in xpu.listed)


@pytest.mark.parametrize(
    ("letters", "variables", "asked", "card"),
    [
        ("ab", {}, "auto", "a"),
        ("ab", {}, "xpu:1", "b"),
        ("abc", {MASK: "2, 0"}, "xpu:1", "c"),
        ("abc", {SELECTOR: "level_zero:1,2"}, "xpu:0", "b"),
        ("abcd", {MASK: "0,2,3", SELECTOR: "level_zero:1,2;opencl:cpu"}, "xpu:1", "d"),
        ("-ab", {}, "xpu:1", "b"),
    ],
)
def test_one_rank_starts_on_its_card_alone(cards, *, letters, variables, asked, card):
    xpu = cards(letters, **variables)
    (chosen,) = choose_devices(asked, None)
    assert seen(xpu) == card
    assert chosen.id == asked.replace("auto", "xpu:0")
    assert (chosen.free >> 30, chosen.is_mirrored) == (10 + letters.index(card), False)
    assert torch_device(chosen.id) == torch.device("xpu:0")
    assert {name: os.environ[name] for name in (MASK, SELECTOR) if name in os.environ} == variables


def test_a_program_that_imports_xrun_keeps_all_its_cards(cards, monkeypatch):
    xpu = cards("ab")
    monkeypatch.setattr("xrun.host._is_command", False)
    assert [choose_devices(x, None)[0].id for x in ("xpu:0", "xpu:1")] == ["xpu:0", "xpu:1"]
    assert seen(xpu) == "ab"


def test_the_next_start_asks_no_child(machine, cards):
    xpu = cards("ab")
    choose_devices("xpu:1", None)
    asked, xpu.listed, xpu.initialized = machine.queries, None, False
    survey.survey.cache_clear()
    choose_devices("xpu:1", None)
    assert (seen(xpu), machine.queries) == ("b", asked)


def test_a_selector_counts_only_once_torch_has_started(cards):
    xpu = cards("ab", **{SELECTOR: "level_zero:1"})
    (chosen,) = choose_devices("auto", None)
    assert (chosen.id, chosen.warnings, seen(xpu)) == ("xpu:0", (), "b")


def test_a_selector_that_leaves_no_gpu_is_named(cards):
    cards("ab", **{SELECTOR: "opencl:cpu"})
    (warning,) = choose_devices("auto", None)[0].warnings
    assert f"unset {SELECTOR}" in warning


@pytest.mark.parametrize("cause", ["init", "start_driver", "variable"])
def test_a_process_that_sees_both_cards_uses_the_right_one(cards, cause):
    xpu = cards("ab", **{ISOLATE: "0"} if cause == "variable" else {})
    getattr(xpu, cause, lambda: None)()
    (chosen,) = choose_devices("xpu:1", None)
    assert (seen(xpu), chosen.free >> 30, chosen.is_mirrored) == ("ab", 11, True)
    assert [torch_device(f"xpu:{n}").index for n in (0, 1)] == [0, 1]


def test_a_second_model_shares_the_card_or_is_refused(tiny, cards, monkeypatch):
    def opened(plan, device):
        raise LookupError(plan.device, plan.devices, str(device))

    cards("ab")
    monkeypatch.setattr(rank_group, "open_backend", opened)
    for asked in ("xpu:1", "auto"):
        with pytest.raises(LookupError) as caught:
            xrun.load(tiny("llama"), device=asked)
        assert caught.value.args == ("xpu:1", ("xpu:1",), "xpu:0")
    assert xrun.make_plan(tiny("llama"), device="xpu:0").memory.available == 10 << 30
    with pytest.raises(UsageError, match=f"(?s)cannot use xpu:0.*unset {ISOLATE}"):
        xrun.load(tiny("llama"), device="xpu:0")


@pytest.mark.parametrize(
    ("isolate", "own", "others"),
    [
        ("", "acd", [("0,2,3", "xpu:2"), ("0,2,3", "xpu:0")]),
        ("1", "c", [("3", "xpu:0"), ("0", "xpu:0")]),
    ],
)
def test_ranks_are_isolated_on_request(tiny, cards, monkeypatch, *, isolate, own, others):
    xpu, started, real = cards("abcd", **{MASK: "0,2,3", ISOLATE: isolate}), [], subprocess.Popen
    plan = replace(xrun.make_plan(tiny("llama"), device="cpu"), tensor_parallel_size=3)
    devices = choose_devices("xpu:1,2,0", None)
    assert (seen(xpu), [each.free >> 30 for each in devices]) == (own, [12, 13, 10])

    def record(words, env, **options):
        if "xrun.engine.worker" not in words:
            return real(words, env=env, **options)
        started.append((env[MASK], words[-1]))
        return SimpleNamespace(kill=lambda: None, wait=lambda seconds: None)

    monkeypatch.setattr(subprocess, "Popen", record)
    WorkerProcesses(replace(plan, devices=tuple(each.id for each in devices))).end(failed=False)
    assert started == others


def test_under_torchrun_a_rank_takes_its_own_card(cards):
    xpu = cards("ab", **{ISOLATE: "1"}, TORCHELASTIC_RUN_ID="x", WORLD_SIZE="2", RANK="1")
    choose_devices("auto", 2)
    assert (seen(xpu), torch_device("xpu:1").index) == ("b", 0)


@pytest.mark.parametrize("isolate", ["", "1"])
def test_plans_that_host_memory_could_not_mirror_bring_a_warning(tiny, cards, monkeypatch, isolate):
    def plan(free):
        monkeypatch.setattr(device, "_cpu", lambda: Device(id="cpu", name="", total=0, free=free))
        return xrun.make_plan(tiny("llama"), tensor_parallel_size=2)

    cards("ab", **{ISOLATE: isolate})
    both = 2 * plan(1 << 40).memory.total
    assert not plan(both).warnings
    assert [f"{ISOLATE}=1" in each for each in plan(both - 1).warnings] == [True] * (not isolate)


def test_the_doctor_tries_a_card_as_a_run_would(cards, monkeypatch):
    cards("ab")
    monkeypatch.setattr(trials, "ask", lambda module, questions, deadline_s: questions)
    question = trials.try_backend("xpu:1", "sycl", 1)
    assert (question["device"], question["variables"]) == ("xpu:0", {MASK: "1"})


def test_an_unknown_choice_is_refused(cards):
    cards("ab", **{ISOLATE: "yes"})
    with pytest.raises(UsageError, match="cannot be 'yes'"):
        choose_devices("auto", None)
