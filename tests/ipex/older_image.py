"""torch 2.8, SYCL runtime 2025 and the real extension. Only `make test-ipex` collects this file."""

import json
from functools import partial

import pytest
import torch

from tests.support.drive import answer, assert_same_logits, logits, prompt, start
from tests.support.oracle import reference_logits, reference_tokens
from tests.support.tiny_configs import FAMILIES
from xrun.cli.main import main
from xrun.kernels import ops
from xrun.kernels.runtime import ipex
from xrun.kernels.runtime.backend import TorchBackend
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.toolchain import installed_version
from xrun.kernels.selfcheck.comparison import all_cases, check

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error::xrun.errors.XrunWarning")


def test_installing_xrun_left_torch_in_place():
    assert torch.__version__.startswith("2.8.")
    assert installed_version(ipex.PACKAGE).startswith("2.8.")


def overflowing(stage):
    op = ops.Norm.case(stage, width=64, rounded=False)
    op.residual[1] *= 1e25
    return op


@pytest.mark.parametrize(
    "case", [ops.Activate.case, ops.Norm.case, partial(ops.Norm.case, width=5120), overflowing]
)
def test_the_fused_ops_equal_their_references(case):
    fused = ipex.fused_ops(CPU)
    assert set(fused) == {ops.Norm, ops.Activate}
    assert check(case, TorchBackend(Workspace(CPU), fused)) is None


def test_every_reference_runs():
    backend = TorchBackend(Workspace(CPU))
    assert not [name for name, case in all_cases().items() if check(case, backend)]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tiny, family):
    folder, tokens = tiny(family), prompt(40)
    engine = start(folder, backend="torch")
    assert ops.Norm in engine.runner.backend.fused
    assert_same_logits(logits(engine, tokens), reference_logits(folder, tokens))
    assert answer(engine, tokens, 6) == reference_tokens(folder, tokens, 6)


@pytest.mark.parametrize(
    "options", ["--quantization int4", "--quantization fp8 --kv-cache-dtype fp8 -tp 2"]
)
def test_chat(tiny, capsys, options):
    command = ["chat", "-m", str(tiny("llama")), "--no-stdin", "--json", *options.split(), "Hi"]
    assert main(command) == 3
    assert "use --backend torch" in capsys.readouterr().err
    assert main([*command, "--backend", "torch", "--max-tokens", "4", "--ignore-eos"]) == 0
    assert len(json.loads(capsys.readouterr().out)["token_ids"]) == 4


def test_the_doctor(capsys, monkeypatch):
    monkeypatch.setenv("XRUN_COLLECTIVES", "distributed")
    assert main(["doctor", "--backend", "torch", "-tp", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backend"]["fused_ops"] == ["Norm", "Activate"]
    assert report["collectives"]["path"] == "gloo"
