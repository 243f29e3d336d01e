"""Safetensors on the hub."""

import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from tests.checkpoint.expect import assert_holds, assert_refused, shards
from tests.checkpoint.fake_hub import MODEL
from xrun.checkpoint import open_checkpoint
from xrun.errors import ModelError


def fetched():
    checkpoint = open_checkpoint(MODEL)
    checkpoint.fetch_weights()
    return checkpoint


def test_only_needed_files_are_downloaded_and_weights_come_last(hub, capfd):
    save_file({"mtp.fc.weight": torch.ones(2)}, hub.folder / "model_extra_tensors.safetensors")
    weights = sorted(hub.folder.glob("*.safetensors"))
    small = {path.name for path in hub.folder.iterdir() if path not in weights}
    (hub.folder / "original").mkdir()
    for file in ("consolidated.safetensors", "pytorch_model.bin", "original/config.json", "a.py"):
        (hub.folder / file).write_text(file)
    capfd.readouterr()

    checkpoint = open_checkpoint(MODEL)
    assert set(hub.downloads) == small
    assert checkpoint.tensors == open_checkpoint(str(hub.folder)).tensors

    amounts, totals = [], []

    @contextmanager
    def progress(label, total, unit):
        totals.append((total, unit))
        yield amounts.append

    checkpoint.fetch_weights(progress)
    assert sorted(hub.downloads) == sorted(small | {path.name for path in weights})
    size = sum(path.stat().st_size for path in weights)
    assert (totals, sum(amounts)) == ([(size, "B")], size)
    assert_holds(checkpoint, *weights)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("listed", [True, False])
def test_a_cached_model_makes_no_request(hub, listed):
    first = fetched()
    if not listed:
        shutil.rmtree(first.folder.parents[1] / "trees")
    hub.requests.clear()
    second = fetched()
    assert second.identity == first.identity == open_checkpoint(MODEL, hub.commit).identity
    assert_holds(second, *shards(hub.folder))
    assert not hub.requests


@pytest.mark.parametrize("absent", ["tokenizer.json", "model-00002-*"])
def test_a_partial_cache_is_completed_at_its_own_commit(hub, absent):
    folder = fetched().folder
    (path,) = folder.glob(absent)
    path.resolve().unlink()
    path.unlink()
    shutil.rmtree(folder.parents[1] / "trees")
    hub.commit = "b" * 40
    hub.downloads.clear()
    assert fetched().folder == folder
    assert hub.downloads == [path.name]


@pytest.mark.parametrize("vocabulary", ["tekken.json", "tiktoken.model", "tokenizer.model"])
def test_every_kind_of_vocabulary_and_template_is_downloaded(hub, vocabulary):
    files = {vocabulary, "chat_template.json", "additional_chat_templates/tool_use.jinja"}
    (hub.folder / "tokenizer.json").unlink()
    (hub.folder / "additional_chat_templates").mkdir()
    for file in files:
        (hub.folder / file).write_text(file)
    folder = open_checkpoint(MODEL).folder
    assert {(folder / file).read_text() for file in files} == files


@pytest.mark.parametrize("beside_json", [True, False])
def test_a_cache_needs_tekken_only_where_it_has_no_tokenizer_json(hub, beside_json):
    (hub.folder / "tekken.json").write_text("{}")
    if not beside_json:
        (hub.folder / "tokenizer.json").unlink()
    path = open_checkpoint(MODEL).folder / "tekken.json"
    path.resolve().unlink()
    path.unlink()
    hub.downloads.clear()
    open_checkpoint(MODEL)
    assert hub.downloads == ([] if beside_json else ["tekken.json"])


def test_a_model_that_is_not_found(hub, monkeypatch):
    assert_refused("owner/mistyped", "owner/mistyped was not found", "hf auth login")
    assert_refused(MODEL, "no revision 'v9'", revision="v9")
    monkeypatch.chdir(hub.folder.parent)
    assert_refused("shardde", "not found", "Did you mean sharded?")


@pytest.mark.parametrize("name", ["./model", "a/b/c", "a b", "a--b", "owner/model:", "~/absent"])
def test_a_path_is_not_sent_to_the_hub(hub, name):
    assert_refused(name, f"folder {name} was not found")
    assert not hub.requests


def test_a_gated_model_opens_once_access_is_given(hub):
    hub.gated = True
    assert_refused(MODEL, "gated", f"huggingface.co/{MODEL}", "hf auth login")
    hub.gated = False
    assert_holds(fetched(), *shards(hub.folder))


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_refused(MODEL, MODEL, "HF_HUB_OFFLINE")


@pytest.mark.parametrize(
    ("failure", "phrase"),
    [
        (httpx2.ConnectError("no route"), "cannot be reached"),
        (httpx2.ProxyError("refused"), "cannot be reached"),
        (503, "HTTP 503"),
    ],
)
def test_a_failure_at_each_stage(hub, failure, phrase):
    hub.failure = failure
    assert_refused(MODEL, MODEL, phrase)
    hub.failure = None
    checkpoint = open_checkpoint(MODEL)
    hub.failure = failure
    assert_refused(MODEL, MODEL, phrase)
    with pytest.raises(ModelError, match=phrase):
        checkpoint.fetch_weights()


def test_a_full_disk_is_refused_before_downloading(hub, monkeypatch):
    checkpoint = open_checkpoint(MODEL)
    hub.downloads.clear()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ModelError, match="HF_HOME"):
        checkpoint.fetch_weights()
    assert not hub.downloads


@pytest.mark.parametrize("header", [b"not a safetensors header", b"[]", b'{"weight": 1}'])
def test_damaged_shards_on_the_hub(hub, header):
    shard = shards(hub.folder)[0]
    shard.write_bytes(len(header).to_bytes(8, "little") + header)
    assert_refused(MODEL, shard.name, "damaged on the hub")


def test_a_truncated_download_names_the_command_that_repairs_it(hub):
    shard = shards(hub.folder)[0]
    shard.write_bytes(shard.read_bytes()[:-1])
    assert_refused(MODEL, "truncated", f"hf download {MODEL} {shard.name}")


def test_a_real_model(smol):
    checkpoint = open_checkpoint(smol)
    checkpoint.fetch_weights()
    assert_holds(checkpoint, checkpoint.folder / "model.safetensors")
