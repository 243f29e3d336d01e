"""Weights that change on disk give one model or an error, and never a stale cache."""

import os
import shutil
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import xrun
from tests.support.drive import logits, prompt, start
from tests.support.tiny import edit_config
from xrun.checkpoint import Checkpoint, open_checkpoint
from xrun.errors import ModelError, RunError
from xrun.io.cache import WEIGHTS, entries
from xrun.quant.formats.stored import Tensors
from xrun.quant.loader import Loader
from xrun.quant.packing import Packing
from xrun.quant.rows import DiskTable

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

    def swap_and_open(name, *_, **__):
        if threading.current_thread() is not threading.main_thread():
            assert filled.wait(60)
            swap()
        return open_checkpoint(name)

    monkeypatch.setattr(Loader, "fill", lambda *given: (fill(*given), filled.set()))
    monkeypatch.setattr("xrun.models.families.open_model", swap_and_open)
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


def test_a_second_load_never_gives_another_model(folder, swap):
    llm = xrun.load(folder, backend="torch")
    llm.load_weights()
    llm.unload_weights()
    swap()
    for _ in range(2):
        with pytest.raises(ModelError, match="changed after it was first loaded"):
            llm.generate("Hi", max_tokens=4)


def test_a_table_on_disk_gives_the_old_rows_or_an_error(folder, swap, request):
    name, rows = "model.embed_tokens.weight", np.arange(5)
    tensors = Tensors(open_checkpoint(str(folder)))
    table = DiskTable(tensors, [name], *tensors.matrix_shape(name))
    table.open()
    old = load_file(folder / FILE)[name][:5].float().clone().numpy()
    os.link(folder / FILE, folder / "backup")
    assert np.array_equal(table.read(rows), old)
    changed = (folder / FILE).stat().st_ctime_ns
    while (folder / "clock").touch() or (folder / "clock").stat().st_ctime_ns == changed:
        pass  # File times advance in ticks.
    swap()
    if request.node.callspec.params["swap"] == "renamed":
        assert np.array_equal(table.read(rows), old)
        return
    with pytest.raises(RunError, match="changed while it was running"):
        table.read(rows)


def test_a_second_load_refuses_another_config(folder):
    """Other ranks would read it anew."""
    (checkpoint := open_checkpoint(str(folder))).fetch_weights()
    edit_config(folder, rms_norm_eps=0.5)
    with pytest.raises(ModelError, match="changed after it was first loaded"):
        checkpoint.fetch_weights()
