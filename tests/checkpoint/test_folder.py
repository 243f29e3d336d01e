import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoint.expect import assert_holds, assert_refused, shards
from xrun.checkpoint import open_checkpoint
from xrun.errors import ModelError, UsageError

INDEX = "model.safetensors.index.json"


def test_a_single_file(single):
    checkpoint = open_checkpoint(str(single))
    assert_holds(checkpoint, single / "model.safetensors")
    assert (checkpoint.name, checkpoint.folder) == (str(single), single)
    assert checkpoint.config == json.loads((single / "config.json").read_text())
    assert checkpoint.generation_config["eos_token_id"] == checkpoint.config["eos_token_id"]
    with pytest.raises(ModelError, match="has no tensor absent"):
        checkpoint.read("absent")


def test_the_generation_config_is_optional(single):
    (single / "generation_config.json").unlink()
    assert open_checkpoint(str(single)).generation_config == {}


def test_home_is_expanded(single, monkeypatch):
    monkeypatch.setenv("HOME", str(single.parent))
    assert open_checkpoint("~/single").folder == single


@pytest.mark.parametrize("indexed", [True, False])
def test_shards(sharded, indexed):
    if not indexed:
        (sharded / INDEX).unlink()
    assert len(shards(sharded)) > 2
    assert_holds(open_checkpoint(str(sharded)), *shards(sharded))
    last = shards(sharded)[-1]
    last.unlink()
    assert_refused(sharded, f"missing {last.name}")


@pytest.mark.parametrize("side", ["model_extra_tensors.safetensors", "mtp.safetensors"])
def test_side_files_are_read_and_copies_are_not(sharded, side):
    save_file({"mtp.fc.weight": torch.ones(2, 2)}, sharded / side)
    shutil.copy(shards(sharded)[0], sharded / "consolidated.safetensors")
    (sharded / "original").mkdir()
    shutil.copy(shards(sharded)[0], sharded / "original" / "mtp.safetensors")
    assert_holds(open_checkpoint(str(sharded)), *shards(sharded), sharded / side)


def test_a_single_file_wins_over_a_stale_index(single, sharded):
    shutil.copy(sharded / INDEX, single)
    assert_holds(open_checkpoint(str(single)), single / "model.safetensors")


def test_another_name_is_accepted_unless_it_is_ambiguous(single):
    weights = (single / "model.safetensors").rename(single / "gptq-4bit.safetensors")
    assert_holds(open_checkpoint(str(single)), weights)
    shutil.copy(weights, single / "gptq-8bit.safetensors")
    assert_refused(single, "several sets", "gptq-4bit", "gptq-8bit")


def test_identity_follows_the_weights(single, sharded):
    def identity(folder):
        return open_checkpoint(str(folder)).identity

    before = identity(single)
    assert before == identity(single) != identity(sharded)
    os.utime(single / "model.safetensors", ns=(1, 1))
    assert identity(single) != before


def test_a_tensor_in_the_index_but_not_in_its_shard(sharded):
    shard = shards(sharded)[1]
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    name, _ = tensors.popitem()
    save_file(tensors, shard)
    assert_refused(sharded, shard.name, f"lacks tensor {name}")


def test_a_tensor_in_two_files(single):
    save_file({"model.norm.weight": torch.ones(2)}, single / "mtp.safetensors")
    assert_refused(single, "model.norm.weight", "model.safetensors and mtp.safetensors")


@pytest.mark.parametrize(
    ("file", "content", "phrase"),
    [
        ("config.json", b'{"a": 1,}', "line 1"),
        ("config.json", b"\xff\xff\xff", "not valid JSON"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("generation_config.json", b"", "not valid JSON"),
        (INDEX, b"{}", "weight_map"),
        (INDEX, b'{"weight_map": {"a": 3}}', "not a file of the checkpoint"),
        (INDEX, b'{"weight_map": {"a": "../x.safetensors"}}', "not a file of the checkpoint"),
    ],
)
def test_bad_json(sharded, file, content, phrase):
    (sharded / file).write_bytes(content)
    assert_refused(sharded, file, phrase)


@pytest.mark.parametrize(
    ("files", "phrase"),
    [
        ([], "no config.json"),
        (["config.json"], "neither model.safetensors"),
        (["config.json", "consolidated.safetensors"], "neither model.safetensors"),
        (["config.json", "pytorch_model.bin"], "pickles (pytorch_model.bin)"),
        (["model-Q4_0.gguf"], "GGUF"),
        (["config.json", "model-Q4_0.gguf"], "GGUF"),
        (["adapter_config.json", "adapter_model.bin"], "in a pickle"),
        (["adapter_config.json"], "lacks adapter_config.json or adapter_model.s"),
    ],
)
def test_folders_of_other_kinds(tmp_path, files, phrase):
    for file in files:
        (tmp_path / file).write_text("{}")
    assert_refused(tmp_path, str(tmp_path), phrase)


def test_wrong_paths(single):
    assert_refused(single.with_name("singel"), "not found", f"Did you mean {single}?")
    assert_refused(single / ("x" * 300), "not found")
    assert_refused(single / "model.safetensors", "is a file", f"such as {single}")
    (single / "model.gguf").touch()
    assert_refused(single / "model.gguf", "GGUF")
    (single / "config.json").unlink()
    (single / "config.json").symlink_to("gone")
    assert_refused(single, "config.json cannot be read")


def test_wrong_usage(single):
    with pytest.raises(UsageError, match="empty"):
        open_checkpoint("")
    with pytest.raises(UsageError, match="revision") as caught:
        open_checkpoint(str(single), "main")
    assert caught.value.render({}).startswith(f"--revision is for hub ids, and {single} is")
    assert caught.value.render({"--revision": "revision"}).startswith("revision is for")
