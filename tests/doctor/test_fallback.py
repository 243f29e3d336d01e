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
from xrun.devices.xpu_query import Xpu
from xrun.errors import ModelError, UsageError


def fallback():
    (chosen,) = choose_devices("auto", None)
    assert chosen.id == "cpu"
    return "\n".join(chosen.warnings)


def test_without_an_intel_gpu_no_process_starts(machine, torch_build, monkeypatch):
    machine.plug(vendor="0x10de", driver="nvidia")
    machine.plug(driver="igc", **{"class": "0x020000"})
    machine.plug(device="damaged")
    machine.plug(driver="vfio-pci", physfn="")
    torch_build("xpu")
    monkeypatch.delattr(subprocess, "Popen")
    assert not survey.survey().gpus
    assert "ONEAPI_DEVICE_SELECTOR" not in os.environ


@pytest.mark.parametrize(("kind", "name"), [(None, "CPU"), ("cuda", "CUDA"), ("hip", "ROCm")])
def test_a_card_beside_the_wrong_torch(machine, torch_build, kind, name):
    machine.plug()
    torch_build(kind)
    assert f"is a {name} build" in fallback()
    assert "+xpu --index-url https://download.pytorch.org/whl/xpu" in fallback()
    assert not choose_devices("cpu", None)[0].warnings
    with pytest.raises(ModelError, match=f"{name} build"):
        choose_devices("xpu", None)


def test_an_old_laptop_is_left_in_peace(machine, torch_build):
    machine.plug("lnl", driver="i915")
    torch_build(None)
    assert not fallback()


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
    ("name", "pci_id", "is_integrated"),
    [
        ("Intel(R) Arc(TM) Graphics", None, True),
        ("Intel(R) Arc(TM) A770 Graphics", None, False),
        ("Graphics", 0x64A0, True),
        ("Graphics", 0xE211, False),
    ],
)
def test_an_older_torch_does_not_say_which_gpu_is_integrated(machine, name, pci_id, is_integrated):
    machine.plug("lnl")
    machine.plug("b60")
    assert device._is_integrated(Xpu(name, "", pci_id, None, 0, 0)) == is_integrated


@pytest.mark.parametrize("is_integrated", [False, True])
def test_only_a_gpu_with_memory_of_its_own_is_crowded(is_integrated):
    gpu = Device(id="xpu:0", name="half free", total=100, free=50, is_integrated=is_integrated)
    assert gpu.is_crowded != is_integrated


def test_an_error_names_options_as_the_front_end_does(machine):
    with pytest.raises(UsageError) as caught:
        choose_devices("{--device}", None)
    assert caught.value.render({}).startswith("--device cannot be '{--device}'.")
    assert caught.value.render({"--device": "device"}).startswith("device cannot be '{--device}'.")


def test_a_model_too_large_for_the_cpu_still_names_the_card(
    tiny, machine, torch_build, monkeypatch, capsys
):
    machine.plug()
    torch_build(None)
    monkeypatch.setattr(device, "_cpu", lambda: Device(id="cpu", name="small", total=9, free=9))
    assert main(["plan", "-m", str(tiny("llama"))]) == 3
    assert "Using the CPU. There is an Intel GPU" in capsys.readouterr().err
