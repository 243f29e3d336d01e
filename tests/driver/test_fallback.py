"""A card that the driver cannot use is never passed over in silence."""

import os

import pytest

from xrun.cli.main import main
from xrun.devices import survey
from xrun.devices.device import choose_devices
from xrun.errors import XrunWarning
from xrun.quantize.export import _check_device

pytestmark = pytest.mark.driver
CRASH = {"STUB_OPEN": "crash"}


def fallback():
    (chosen,) = choose_devices("auto", None)
    assert chosen.id == "cpu"
    return "\n".join(chosen.warnings)


@pytest.mark.parametrize(
    ("state", "fix"),
    [
        ({"driver": None}, "modprobe xe"),
        ({"driver": "vfio-pci"}, "unset-override 0000:03:00.0"),
        ({"node": False}, "--device /dev/dri"),
    ],
)
def test_a_card_out_of_reach(machine, queries, state, fix):
    machine.plug(**state)
    assert fix in fallback()
    assert not queries


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (CRASH, ["crashed (Segmentation fault)", "libze-intel-gpu1"]),
        (CRASH | {"SETVARS_COMPLETED": "1"}, ["crashed", "without oneAPI's setvars.sh"]),
        ({"ZE_AFFINITY_MASK": "7"}, ["ZE_AFFINITY_MASK=7", "unset ZE_AFFINITY_MASK"]),
        ({"ONEAPI_DEVICE_SELECTOR": "opencl:cpu"}, ["unset ONEAPI_DEVICE_SELECTOR"]),
        ({"ONEAPI_DEVICE_SELECTOR": "nonsense"}, ["The query for Intel GPUs"]),
    ],
)
def test_a_query_that_goes_wrong(machine, queries, variables, words):
    machine.plug()
    os.environ.update(variables)
    assert all(each in fallback() for each in words), fallback()
    assert os.environ["ONEAPI_DEVICE_SELECTOR"] == "opencl:cpu"
    assert len(queries) == 1


def test_a_query_that_hangs(machine, monkeypatch):
    machine.plug()
    os.environ["STUB_OPEN"] = "hang"
    monkeypatch.setattr(survey, "_DEADLINE_S", 1)
    assert "gave no answer" in fallback()


def test_a_card_that_the_driver_does_not_list(machine):
    machine.plug(opens=False)
    assert all(each in fallback() for each in ("sees 0 of 1", "libze-intel-gpu1")), fallback()


def test_a_good_answer_stands_until_the_drivers_change(machine, queries):
    machine.plug()

    def queries_after_a_start():
        survey.survey.cache_clear()
        (chosen,) = choose_devices("auto", None)
        assert (chosen.id, chosen.warnings) == ("xpu:0", ())
        return len(queries)

    before = dict(os.environ)
    assert queries_after_a_start() == 1
    os.environ.clear()
    os.environ.update(before)
    assert queries_after_a_start() == 1
    (machine.root / "etc").mkdir()
    (machine.root / "etc/ld.so.cache").touch()
    assert queries_after_a_start() == 2
    survey.forget()
    assert queries_after_a_start() == 3
    assert "ONEAPI_DEVICE_SELECTOR" not in os.environ


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"driver": None}, "No kernel driver"), ({"opens": False}, "sees 1 of 2")],
)
def test_an_integrated_gpu_in_place_of_a_card(machine, state, cause):
    machine.plug("lnl")
    machine.plug(**state)
    (warning,) = choose_devices("auto", None)[0].warnings
    assert warning.startswith("Using the integrated GPU.")
    assert cause in warning
    assert not choose_devices("xpu:0", None)[0].warnings


def test_chat_survives_a_crash_on_the_cpu_device_and_says_so_even_when_quiet(
    machine, trained, capsys
):
    machine.plug()
    os.environ.update(CRASH)
    arguments = ["chat", "-m", str(trained.folder), "--no-stdin", "--quiet", "--max-tokens", "2"]
    assert main([*arguments, "--mtp", "0", "Hello"]) == 0
    assert capsys.readouterr().err.startswith("warning: Using the CPU. The query for Intel GPUs")


def test_quantize_says_so_too(machine):
    machine.plug()
    os.environ.update(CRASH)
    with pytest.warns(XrunWarning, match="Using the CPU.*crashed"):
        _check_device("auto")
