"""When the extension is loaded and which ops it gets, with a mock in its place."""

import sys

import pytest
import torch

from tests.support.drive import assert_same_logits, logits, prompt, start
from tests.support.oracle import reference_logits
from xrun.errors import XrunWarning
from xrun.kernels import ops
from xrun.kernels.runtime import ipex

CPU = torch.device("cpu")
MODULE = "intel_extension_for_pytorch"
MATCHING = ".".join(torch.__version__.split(".")[:2]) + ".10"
LIBRARY = """
import torch.nn.functional as F
calls = []
def rms_norm(x, weight, epsilon):
    calls.append(x.shape)
    return F.rms_norm(x, weight.shape, weight, epsilon)
def silu_mul(gate, up, out):
    return F.silu(gate) * up
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(version, source):
        (folder := tmp_path / MODULE / "llm").mkdir(parents=True)
        (folder / "functional.py").write_text(source)
        (folder.parent / "__init__.py").touch()
        (record := tmp_path / f"{MODULE}-{version}.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {ipex.PACKAGE}\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.startswith(MODULE)]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("version", "device", "reason"),
    [("2.1.0", "cpu", "needs torch 2.1,"), (MATCHING, "xpu", "CPU build")],
)
def test_one_that_does_not_match_is_never_imported(install, version, device, reason):
    install(version, LIBRARY)
    with pytest.warns(XrunWarning, match=reason):
        assert not ipex.fused_ops(torch.device(device))
    assert MODULE not in sys.modules


def test_an_import_that_exits_is_survived(install, capsys):
    install(MATCHING, "print('ERROR!'); raise SystemExit(127)")
    with pytest.warns(XrunWarning, match="importing it failed"):
        assert not ipex.fused_ops(CPU)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("fault", [("* up", "+ up"), ("def silu_mul", "def other")])
def test_a_wrong_or_missing_op_is_left_out(install, fault):
    install(MATCHING, LIBRARY.replace(*fault))
    assert list(ipex.fused_ops(CPU)) == [ops.Norm]


def test_a_model_runs_on_the_fused_ops(install, tiny):
    folder, tokens = tiny("llama"), prompt(9)
    expected = reference_logits(folder, tokens)
    install(MATCHING, LIBRARY)
    engine = start(folder, backend="torch")
    (calls := sys.modules[f"{MODULE}.llm.functional"].calls).clear()
    assert_same_logits(logits(engine, tokens), expected)
    assert calls
