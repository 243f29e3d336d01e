import json

import pytest

from xrun.cli.main import main


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path))
    path = tmp_path / "kernels" / f"accept-{'0' * 24}.spirv"
    path.parent.mkdir()
    path.write_bytes(b"12345")
    return path


def test_a_bad_limit_does_not_stop_clearing(kernel, monkeypatch, capsys):
    monkeypatch.setenv("XRUN_CACHE_GIB", "10G")
    assert main(["cache", "clear", "--json"]) == 0
    assert not kernel.exists()
    printed, errors = capsys.readouterr()
    assert json.loads(printed)["weights_limit_bytes"] is None
    assert "XRUN_CACHE_GIB" in errors


@pytest.mark.parametrize(("part", "size"), [("kernels", 5), ("Weights", 0), ("all", 5)])
def test_a_part_alone_is_listed(kernel, capsys, part, size):
    assert main(["cache", part, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kernels"]["bytes"] == size
    assert kernel.exists()


@pytest.mark.parametrize("words", [("kernels", "weights"), ("kernels", "clear"), ("purge",)])
def test_other_words_are_refused(kernel, words):
    assert main(["cache", *words]) == 2
    assert kernel.exists()
