"""A card that cannot be used is never passed over in silence."""

import grp
import os
import pwd
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from xrun.cli.main import main
from xrun.devices import device, hardware, survey
from xrun.devices.device import Device, choose_devices
from xrun.errors import ModelError, XrunWarning
from xrun.quantize.export import _check_device

CRASH = "os.kill(os.getpid(), signal.SIGSEGV)"
INTEGRATED = "0000:00:02.0"
CARD = {"name": "Intel(R) Arc(TM) Pro B60 Graphics", "is_integrated_gpu": False}


def fallback():
    (chosen,) = choose_devices("auto", None)
    assert chosen.id == "cpu"
    return "\n".join(chosen.warnings)


def test_without_an_intel_gpu_no_process_starts(machine, monkeypatch):
    machine.plug(vendor="0x10de", driver="nvidia")
    machine.plug("0000:04:00.0", driver="igc", **{"class": "0x020000"})
    machine.plug("0000:05:00.0", device="damaged")
    machine.plug("0000:06:00.1", driver="vfio-pci", physfn="")
    machine.build("xpu")
    monkeypatch.delattr(subprocess, "Popen")
    assert not survey.survey().gpus
    assert "ONEAPI_DEVICE_SELECTOR" not in os.environ


@pytest.mark.parametrize(("kind", "name"), [(None, "CPU"), ("cuda", "CUDA"), ("hip", "ROCm")])
def test_a_card_beside_the_wrong_torch(machine, kind, name):
    machine.plug()
    machine.build(kind)
    assert f"is a {name} build" in fallback()
    assert "+xpu --index-url https://download.pytorch.org/whl/xpu" in fallback()
    assert not choose_devices("cpu", None)[0].warnings
    with pytest.raises(ModelError, match=f"{name} build"):
        choose_devices("xpu", None)


def test_an_old_laptop_is_left_in_peace(machine):
    machine.plug(INTEGRATED, driver="i915")
    machine.build(None)
    assert not fallback()


@pytest.mark.parametrize(
    ("state", "fix"),
    [
        ({"driver": None}, "modprobe xe"),
        ({"driver": "vfio-pci"}, "unset-override 0000:03:00.0"),
        ({"node": False}, "--device /dev/dri"),
    ],
)
def test_a_card_out_of_reach(machine, state, fix):
    machine.plug(**state)
    machine.driver(CRASH)
    assert fix in fallback()
    assert machine.queries == 0


@pytest.mark.parametrize(
    ("group", "mode", "members", "fix"),
    [
        (992, 0o660, [], "sudo usermod -aG render someone"),
        (992, 0o660, ["someone"], "newgrp render"),
        (993, 0o660, [], "--group-add 993"),
        (0, 0o660, [], "sudo chgrp render"),
        (992, 0o600, [], "chmod g+rw"),
    ],
)
def test_a_forbidden_render_node(machine, monkeypatch, *, group, mode, members, fix):
    machine.plug()
    (gpu,) = hardware.intel_gpus()
    groups = {992: SimpleNamespace(gr_name="render", gr_mem=members)}
    with monkeypatch.context() as patch:  # root may open anything, and others may not chown.
        patch.setattr(os, "access", lambda *_: False)
        patch.setattr(Path, "stat", lambda _, **__: SimpleNamespace(st_gid=group, st_mode=mode))
        patch.setattr(grp, "getgrgid", groups.__getitem__)
        patch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_name="someone"))
        cause, advice = gpu.problem().split("\n")
    assert "renderD128" in cause
    assert fix in advice


@pytest.mark.parametrize(
    ("answer", "variables", "words"),
    [
        (CRASH, {}, ["crashed (Segmentation fault)", "libze-intel-gpu1"]),
        (CRASH, {"SETVARS_COMPLETED": "1"}, ["crashed", "without oneAPI's setvars.sh"]),
        ("1 / 0", {}, ["failed (ZeroDivisionError"]),
        ("0", {}, ["sees 0 of 1", "libze-intel-gpu1", "intel-opencl-icd"]),
        ("0", {"ZE_AFFINITY_MASK": "7"}, ["ZE_AFFINITY_MASK=7", "unset ZE_AFFINITY_MASK"]),
    ],
)
def test_a_query_that_goes_wrong(machine, answer, variables, words):
    machine.plug()
    machine.driver(answer)
    os.environ.update(variables)
    assert all(each in fallback() for each in words), fallback()
    assert os.environ["ONEAPI_DEVICE_SELECTOR"] == "opencl:cpu"
    assert machine.queries == 1


def test_a_query_that_hangs(machine, monkeypatch):
    machine.plug()
    machine.driver("time.sleep(600)")
    monkeypatch.setattr(survey, "_DEADLINE_S", 0)
    assert "gave no answer" in fallback()


def test_a_good_answer_stands_until_the_drivers_change(machine):
    machine.plug()
    machine.driver("1", CARD)

    def queries_after_a_start():
        survey.survey.cache_clear()
        (chosen,) = choose_devices("auto", None)
        assert (chosen.id, chosen.warnings) == ("xpu:0", ())
        return machine.queries

    assert [queries_after_a_start(), queries_after_a_start()] == [1, 1]
    (machine.root / "etc").mkdir()
    (machine.root / "etc/ld.so.cache").touch()
    assert queries_after_a_start() == 2
    survey.forget()
    assert queries_after_a_start() == 3
    assert "ONEAPI_DEVICE_SELECTOR" not in os.environ


def test_an_integrated_gpu_in_place_of_a_card(machine):
    machine.plug(INTEGRATED, driver="i915")
    machine.plug(driver=None)
    machine.driver("1", {"name": "Iris", "is_integrated_gpu": True})
    (warning,) = choose_devices("auto", None)[0].warnings
    assert warning.startswith("Using the integrated GPU. No kernel driver")
    assert not choose_devices("xpu:0", None)[0].warnings


def test_an_integrated_gpu_does_not_count_for_a_card_that_the_driver_cannot_see(machine):
    machine.plug(INTEGRATED, driver="i915")
    machine.plug()
    machine.driver("1", {"name": "Iris", "is_integrated_gpu": True})
    (warning,) = choose_devices("auto", None)[0].warnings
    assert warning.startswith("Using the integrated GPU. torch sees 1 of 2")


@pytest.mark.parametrize(
    "devices",
    [
        [{"name": "Intel(R) Arc(TM) Graphics"}, {"name": "Intel(R) Arc(TM) A770 Graphics"}],
        [{"name": "Graphics", "device_id": 0x7D55}, {"name": "Graphics", "device_id": 0xE211}],
    ],
)
def test_an_older_torch_still_takes_the_card(machine, devices):
    machine.plug(INTEGRATED, driver="i915", device="0x7d55")
    machine.plug()
    machine.driver("2", *devices)
    assert choose_devices("auto", None)[0].id == "xpu:1"


def test_chat_survives_a_crash_and_says_so_even_when_quiet(tiny, machine, capsys):
    arguments = ["chat", "-m", str(tiny("llama")), "--backend", "torch", "--no-stdin", "--quiet"]
    machine.plug()
    machine.driver(CRASH)
    capsys.readouterr()
    assert main([*arguments, "--max-tokens", "2", "Hello"]) == 0
    assert capsys.readouterr().err.startswith("warning: Using the CPU. The query for Intel GPUs")


def test_a_model_too_large_for_the_cpu_still_names_the_card(tiny, machine, monkeypatch, capsys):
    machine.plug()
    machine.build(None)
    monkeypatch.setattr(device, "_cpu", lambda: Device(id="cpu", name="small", total=9, free=9))
    assert main(["plan", "-m", str(tiny("llama"))]) == 3
    assert "Using the CPU. There is an Intel GPU" in capsys.readouterr().err


def test_quantize_says_so_too(machine):
    machine.plug()
    machine.driver(CRASH)
    with pytest.warns(XrunWarning, match="Using the CPU.*crashed"):
        _check_device("auto")
