"""A fault of the device closes the model."""

import pytest

import xrun
from xrun.cli.main import main
from xrun.engine.runner import Runner
from xrun.errors import DeviceError, RunError


def fail(*arguments):
    raise RunError("The device was reset.")


def test_the_next_request_loads_the_model_again(tiny, monkeypatch):
    llm = xrun.load(tiny("llama"), backend="torch")
    expected = llm.generate("Hello", max_tokens=4).token_ids
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", fail)
        with pytest.raises(DeviceError, match="reset"):
            llm.generate("Hello", max_tokens=4)
    assert llm.generate("Hello", max_tokens=4).token_ids == expected


def test_a_conversation_ends_with_exit_4(tiny, monkeypatch, capsys):
    lines = iter(["Hello", "Again"])
    monkeypatch.setattr("xrun.cli.chat.command.stdin_is_terminal", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: next(lines))
    monkeypatch.setattr(Runner, "run", fail)
    assert main(["chat", "-m", str(tiny("llama")), "--backend", "torch"]) == 4
    assert "reset" in capsys.readouterr().err
    assert list(lines) == ["Again"]


def test_a_reset_that_torch_meets_first_is_named(tiny, monkeypatch, capsys):
    def copy(*arguments):
        raise RuntimeError("level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)")

    monkeypatch.setattr(Runner, "run", copy)
    assert main(["chat", "-m", str(tiny("llama")), "--backend", "torch", "--no-stdin", "Hi"]) == 4
    assert "The GPU was reset" in capsys.readouterr().err
