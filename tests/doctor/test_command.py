import json
import os
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from xrun.cli.main import main
from xrun.doctor import machine as doctor
from xrun.doctor import trials
from xrun.io.child import ChildError


@pytest.fixture
def examine(machine, capsys):
    def run(*arguments):
        code = main(["doctor", "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert code == (0 if report["ok"] else 3)
        return report

    return run


def problems(report):
    return "\n".join("{severity}: {cause} {fix}".format(**each) for each in report["problems"])


def test_the_cpu_works_with_the_gpus_hidden(machine, torch_build, examine):
    """The trials are real: a kernel in one child, and sums between two more."""
    machine.plug()
    torch_build(None)
    os.environ["XRUN_COLLECTIVES"] = "distributed"
    report = examine("-tp", "2")
    assert report["ok"], problems(report)
    assert [each["severity"] for each in report["problems"]] == ["warning"]
    assert report["machine"]["torch"] == torch.__version__
    assert report["machine"]["sycl_runtime"] == metadata.version("intel-sycl-rt")
    assert report["backend"]["driver"]
    assert (report["collectives"]["ranks"], report["collectives"]["path"]) == (2, "gloo")


def test_every_problem_is_named_and_stops_only_a_run_on_the_gpu(
    machine, torch_build, no_trial, examine
):
    machine.plug(node=False)
    torch_build("cuda")
    assert examine()["ok"]
    report = examine("--device", "XPU")
    assert not report["ok"]
    assert report["gpus"][0]["node"] is None
    assert "--device /dev/dri" in problems(report)
    assert "CUDA build" in problems(report)


@pytest.mark.parametrize(
    ("module", "call", "name"),
    [(torch, "mm", "matmul"), (torch.nn.functional, "scaled_dot_product_attention", "attention")],
)
@pytest.mark.parametrize("fault", ["fails", "gives wrong values"])
def test_a_fault_in_torchs_own_ops(machine, examine, monkeypatch, *, module, call, name, fault):
    real = getattr(module, call)

    def faulty(*arguments, **options):
        if arguments[0].dtype == torch.float16 and fault == "fails":
            raise RuntimeError("OpenCL device not found")
        return real(*arguments, **options) * (1.1 if arguments[0].dtype == torch.float16 else 1)

    def on_the_cpu(module, questions, deadline_s):
        return [trials._try(questions[0] | {"device": "cpu"})]

    monkeypatch.setattr(trials, "ask", on_the_cpu)
    monkeypatch.setattr(module, call, faulty)
    found = problems(examine("--backend", "torch"))
    assert f"error: torch's {name} {fault}" in found


def test_an_old_runtime_stops_only_the_sycl_backend(no_trial, examine, monkeypatch):
    real, old = metadata.distribution, SimpleNamespace(version="2025.3.1")
    monkeypatch.setattr(metadata, "distribution", lambda x: old if "sycl" in x else real(x))
    report = examine("--kernels")
    assert not report["ok"]
    assert "--backend torch" in problems(report)
    assert examine("--backend", "torch")["ok"]


def test_no_compiler_and_no_cache(machine, no_trial, examine):
    (machine.root / "file").touch()
    os.environ.update(CXX="no-such-c++", XRUN_CACHE=str(machine.root / "file/cache"))
    found = problems(examine())
    assert "apt install g++" in found
    assert "Set XRUN_CACHE" in found


@pytest.mark.parametrize(
    ("trial", "fix"), [("try_backend", "--backend torch"), ("try_collectives", "COLLECTIVES=host")]
)
def test_a_trial_that_crashes(no_trial, examine, monkeypatch, trial, fix):
    def crash(*arguments):
        raise ChildError("crashed (Aborted)")

    monkeypatch.setattr(doctor, "try_collectives", lambda *_: {"warning": None})
    monkeypatch.setattr(doctor, trial, crash)
    report = examine("-tp", "2")
    (problem,) = report["problems"]
    assert not report["ok"]
    assert "crashed (Aborted)" in problem["cause"]
    assert fix in problem["fix"]


@pytest.mark.parametrize(
    "arguments", ["-tp 0", "-tp 999", "--device tpu", "--backend cuda", "--backend torch --tune"]
)
def test_bad_options(machine, arguments):
    assert main(["doctor", *arguments.split()]) == 2
