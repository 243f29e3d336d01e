"""Weights that change on disk give one model or an error, and never a stale cache."""

import os
import shutil
import threading

import pytest
import torch

import xrun
from tests.drive import logits, prompt, start
from xrun.checkpoint import Checkpoint, open_checkpoint
from xrun.errors import ModelError
from xrun.io.cache import WEIGHTS, entries
from xrun.quant.loader import Loader
from xrun.quant.packing import Packing

FILE = "model.safetensors"


@pytest.fixture
def folder(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(tiny("qwen3"), tmp_path / "model")
    os.utime(folder / FILE, (1, 1))
    return folder


@pytest.fixture(params=["renamed", "in place"])
def swap(request, tiny, folder):
    """Puts other weights of equal size and mtime in the folder."""
    other = (tiny("qwen3", seed=1) / FILE).read_bytes()
    assert len(other) == (folder / FILE).stat().st_size

    def run():
        path = folder / ("new" if request.param == "renamed" else FILE)
        path.touch()
        with path.open("r+b") as file:
            file.write(other)
        os.utime(path, (1, 1))
        path.replace(folder / FILE)

    return run


def run(folder):
    return logits(start(folder, backend="torch", quantization="int8"), prompt(5))


@pytest.mark.parametrize("when", ["half-way", "after the last read"])
def test_a_swap_during_a_load_is_an_error_and_is_not_cached(folder, swap, tiny, monkeypatch, when):
    jobs, pack, at = [], Packing.run, None

    def pack_and_swap(job, *arguments):
        pack(job, *arguments)
        jobs.append(job)
        if len(jobs) == at:
            swap()

    monkeypatch.setattr(Packing, "run", pack_and_swap)
    expected = run(tiny("qwen3", seed=1))
    at = len(jobs) + len(jobs) // (2 if when == "half-way" else 1)
    with pytest.raises(ModelError, match=f"{FILE} changed after it was opened"):
        run(folder)
    assert len(list(entries(WEIGHTS))) == 1
    assert torch.equal(run(folder), expected)


def test_ranks_never_read_two_models(folder, swap, on_ranks, monkeypatch):
    """Rank 1 is so late that rank 0 has read all of the old file."""
    filled, fill = threading.Event(), Loader.fill

    def swap_and_open(name):
        assert filled.wait(60)
        swap()
        return open_checkpoint(name)

    monkeypatch.setattr(Loader, "fill", lambda *given: (fill(*given), filled.set()))
    monkeypatch.setattr("xrun.checkpoint.open_checkpoint", swap_and_open)
    with pytest.raises(ModelError, match="changed after it was opened"):
        on_ranks(folder, 2, backend="torch")


def test_the_cache_notices_weights_of_equal_size_and_mtime(folder, swap, tiny):
    old = run(folder)
    swap()
    new = run(folder)
    assert torch.equal(new, run(tiny("qwen3", seed=1)))
    assert not torch.equal(new, old)


def test_the_contents_count_where_an_image_freezes_inodes_and_times(folder, swap, monkeypatch):
    monkeypatch.setattr(Checkpoint, "_check_stamp", lambda *_: None)
    before = open_checkpoint(str(folder)).identity
    swap()
    assert open_checkpoint(str(folder)).identity != before


def test_a_chmod_between_loads_is_no_change(folder):
    llm = xrun.load(folder, backend="torch")
    before = llm.generate("Hi", max_tokens=4).token_ids
    (folder / FILE).chmod(0o600)
    llm.unload_weights()
    assert llm.generate("Hi", max_tokens=4).token_ids == before
