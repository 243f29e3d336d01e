"""`xrun models`, on the hub's real client and cache."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from tests.checkpoint.fake_hub import MODEL
from tests.checkpoint.gguf.drafter_writer import write_mtp_apart
from tests.checkpoint.gguf.writer import write_gguf
from tests.checkpoint.test_lora import TOKENS, adapter_for
from tests.support.drive import assert_drafts_match, assert_same_logits, logits, plan_for, start
from tests.support.tiny import edit_config
from xrun.cli.main import main
from xrun.io.cache import WEIGHTS, cache_folder


@pytest.fixture
def listed(hub, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path / "own"))

    def get():
        capsys.readouterr()
        before = len(hub.requests)
        assert (main(["models", "--json"]), len(hub.requests)) == (0, before)
        return {row.pop("model"): row for row in json.loads(capsys.readouterr().out)["models"]}

    return get


def answering(monkeypatch, text):
    monkeypatch.setattr("xrun.cli.models.stdin_is_terminal", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO(text))


def test_a_model_is_pulled_listed_and_removed_with_its_packed_weights(hub, listed, monkeypatch):
    assert listed() == {}
    assert main(["plan", "-m", MODEL, "--backend", "torch"]) == 0
    assert listed()[MODEL]["problem"] == "its weights are not downloaded"
    assert main(["models", "pull", MODEL]) == 0
    assert main(["chat", "-m", MODEL, "-q", "int8", "--backend", "torch", "-n", "1", "Hi"]) == 0
    (packed,) = (cache_folder() / WEIGHTS).iterdir()
    row = listed()[MODEL]
    assert row["bytes"] == sum(path.stat().st_size for path in hub.folder.iterdir())
    assert (row["runs"], row["packed_bytes"]) == (True, packed.stat().st_size)

    (other := packed.with_name(f"{'0' * 24}.packed")).write_text('{"model": "a/b", "format": ""}')
    assert main(["models", "rm", MODEL]) == 2  # There is nobody to ask.
    answering(monkeypatch, "\n")
    assert (main(["models", "rm", MODEL]), list(listed())) == (0, [MODEL])
    answering(monkeypatch, "y\n")
    assert (main(["models", "rm", MODEL.upper()]), listed()) == (0, {})
    assert list(other.parent.iterdir()) == [other]
    assert not list(Path(constants.HF_HUB_CACHE).glob("models--*"))


def test_a_model_that_cannot_run_is_not_pulled_and_says_why(hub, listed, capsys):
    from huggingface_hub import snapshot_download

    edit_config(hub.folder, model_type="t5")
    assert main(["models", "pull", MODEL]) == 3
    assert not any(file.endswith(".safetensors") for file in hub.downloads)
    snapshot_download(MODEL)
    assert listed()[MODEL]["problem"] == "it is a 't5' model, which xrun cannot run"
    assert main(["models"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header.split() == ["MODEL", "SIZE", "PACKED", "RUNS"]
    assert row[header.index("RUNS") :] == "no: it is a 't5' model, which xrun cannot run"
    assert main(["models", "rm", "owner/modle", "-y"]) == 2
    assert f"Did you mean {MODEL}?" in capsys.readouterr().err


def test_each_gguf_model_of_a_repository_stands_alone(hub, listed, tiny, tmp_path):
    (folder := tmp_path / "gguf").mkdir()
    hub.folder, names = folder, [f"{MODEL}:{quant}" for quant in ("F16", "Q8_0")]
    for quant in ("F16", "Q8_0"):
        write_gguf(tiny("llama"), folder / f"tiny-{quant}.gguf", (quant,))
    assert [main(["models", "pull", name]) for name in names] == [0, 0]
    assert {name: row["runs"] for name, row in listed().items()} == dict.fromkeys(names, True)
    assert (main(["models", "rm", names[0], "--yes"]), list(listed())) == (0, names[1:])
    assert listed()[names[1]]["bytes"] == (folder / "tiny-Q8_0.gguf").stat().st_size


def test_a_side_drafter_comes_with_its_model_or_with_a_later_pull(hub, listed, trained):
    shutil.rmtree(hub.folder)
    (hub.folder / "MTP").mkdir(parents=True)
    name, head = f"{MODEL}:Q2_K", "MTP/mtp-a-Q8_0.gguf"
    write_mtp_apart(trained.folder, hub.folder / "a-Q2_K.gguf", hub.folder / head)
    assert (plan_for(name).speculation.method, hub.downloads) == ("mtp", [])
    start(name, mtp=0)
    assert hub.downloads == ["a-Q2_K.gguf"]
    hub.requests.clear()
    assert (plan_for(name).speculation, hub.requests) == (None, [])

    assert main(["models", "pull", name]) == 0
    assert hub.downloads == ["a-Q2_K.gguf", head]
    hub.requests.clear()
    assert max(assert_drafts_match(start(name, mtp=2), trained.folder, trained.passage[:9], 3)) == 2
    assert (listed().keys(), hub.requests) == ({name}, [])

    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.downloads.clear()
    start(name)
    assert sorted(hub.downloads) == [head, "a-Q2_K.gguf"]


def test_an_adapter_is_pulled_and_runs_on_its_base(hub, listed, tiny):
    shutil.rmtree(hub.folder)
    with torch.no_grad():
        expected = adapter_for(tiny("llama"), hub.folder)
    assert main(["models", "pull", MODEL]) == 0
    assert listed()[MODEL]["runs"]
    hub.requests.clear()
    assert_same_logits(logits(start(MODEL, backend="torch"), TOKENS), expected)
    assert not hub.requests
