"""Quantizing at load is paid once."""

import json
import os
import shutil

import pytest
import torch

from tests.checkpoint.gguf.writer import write_gguf
from tests.models.tiers import cases
from tests.support.drive import logits, prompt, start
from xrun.cli.main import main
from xrun.io.cache import WEIGHTS, entries
from xrun.kernels.ops import Quantize
from xrun.quant.packing import Packing


@pytest.fixture
def load(tiny, tmp_path, monkeypatch):
    """Loads a model. Gives its logits, and whether any weight was quantized."""
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path / "cache"))
    searches, reference = [], Quantize.reference
    monkeypatch.setattr(Quantize, "reference", lambda op: searches.append(op) or reference(op))

    def run(folder=None, quantization="int4", **options):
        searches.clear()
        engine = start(
            folder or tiny("qwen3"), backend="torch", quantization=quantization, **options
        )
        return logits(engine, prompt(5)), bool(searches)

    return run


def test_the_second_load_searches_nothing(load):
    (first, searched), (second, again) = load(), load()
    assert (searched, again) == (True, False)
    assert torch.equal(first, second)


def test_a_gguf_file_is_repacked_once(load, tiny, tmp_path, monkeypatch):
    repacked, run = [], Packing.run

    def noting(job, *rest):
        repacked.append(bool(job.matrix.format.group))
        run(job, *rest)

    monkeypatch.setattr(Packing, "run", noting)
    path = write_gguf(tiny("qwen3"), tmp_path / "m.gguf", ("Q8_0", "Q4_0", "F16"))
    first, _ = load(path, "auto")
    assert any(repacked)
    repacked.clear()
    assert torch.equal(load(path, "auto")[0], first)
    assert not any(repacked)
    write_gguf(tiny("qwen3", seed=1), path, ("Q8_0", "Q4_0", "F16"))
    assert not torch.equal(load(path, "auto")[0], first)


def test_other_settings_or_changed_weights_search_again(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    load(folder)
    assert load(folder, group_size=32)[1]
    assert load(folder, "fp8")[1]
    shutil.copyfile(tiny("qwen3", seed=1) / "model.safetensors", folder / "model.safetensors")
    assert torch.equal(load(folder)[0], load(tiny("qwen3", seed=1))[0])


@pytest.mark.parametrize(
    "damage",
    cases(
        [lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:]],
        [lambda data: data[:-100], lambda data: data + b"more", lambda data: b""],
    ),
)
def test_a_damaged_entry_is_made_again(load, damage):
    expected, _ = load()
    (entry,) = entries(WEIGHTS)
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    found, searched = load()
    assert (torch.equal(found, expected), searched, load()[1]) == (True, True, False)


def test_the_entry_used_longest_ago_makes_room(load, monkeypatch):
    load(group_size=128)
    (first,) = entries(WEIGHTS)
    monkeypatch.setenv("XRUN_CACHE_GIB", f"{2.5 * first.size / 2**30:.9f}")
    load(group_size=64)
    for entry in entries(WEIGHTS):
        os.utime(entry.path, (0, 1 if entry.path == first.path else 2))
    load(group_size=128)
    load(group_size=32)
    kept = {entry.description()["format"] for entry in entries(WEIGHTS)}
    assert kept == {"int4 group 128", "int4 group 32"}


def test_a_limit_of_zero_or_an_unusable_folder_keeps_nothing(load, tmp_path, monkeypatch):
    monkeypatch.setenv("XRUN_CACHE_GIB", "0")
    assert [load()[1], load()[1]] == [True, True]
    monkeypatch.delenv("XRUN_CACHE_GIB")
    (tmp_path / "file").touch()
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path / "file" / "cache"))
    assert [load()[1], load()[1]] == [True, True]


def test_xrun_cache_lists_and_clears_only_its_own_files(load, tiny, tmp_path, capsys):
    def cache(*words):
        capsys.readouterr()
        assert main(["cache", *words]) == 0
        return capsys.readouterr().out

    load(group_size=128)
    (mine := tmp_path / "cache" / "weights" / "notes.txt").touch()
    (listed,) = json.loads(cache("--json"))["weights"]
    assert (listed["model"], listed["format"]) == (str(tiny("qwen3")), "int4 group 128")
    cache("clear", "kernels")
    assert "int4 group 128" in cache("list")
    assert cache("clear").startswith("Removed 0.")
    assert list(mine.parent.iterdir()) == [mine]
