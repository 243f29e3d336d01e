"""The comparison with llama.cpp. Tests that need its long build are skipped without it."""

import json

import numpy as np
import pytest
import torch

from benchmarks.compare import choose_rows, main
from benchmarks.perplexity import WINDOW, cut_windows, perplexity
from benchmarks.results import Result, Side, markdown_table
from benchmarks.rows import ROWS, SMALL_MODEL
from benchmarks.worker import Worker
from xrun.errors import RunError, UsageError


def test_perplexity_equals_torchs_cross_entropy():
    table = 5 * np.random.default_rng(0).standard_normal((50, 50), dtype=np.float32)
    windows = cut_windows(np.random.default_rng(1).integers(50, size=1100).tolist(), 2)
    ids = torch.tensor(windows)
    loss = torch.nn.functional.cross_entropy(
        torch.from_numpy(table)[ids[:, :-1].flatten()], ids[:, 1:].flatten()
    )
    assert perplexity(table.__getitem__, windows) == pytest.approx(loss.exp().item(), rel=1e-5)
    with pytest.raises(UsageError, match="fewer --windows"):
        cut_windows(range(WINDOW), 2)


def test_the_ratio_is_against_the_setting_with_the_best_median():
    xrun = Side("", 10**9, {"default": [48.0, 1.0, 50.0]})
    llama = Side("", 10**9, {"lucky": [99.0, 20.0, 20.0], "steady": [32.0, 31.0, 33.0]})
    result = Result(ROWS["batch"], xrun, llama, read_gb_per_s=[6.0])
    assert result.ratio == 48 / 32
    assert result.bandwidth_share(xrun) == 48 / 16 / 6
    assert "| 1.50× |" in markdown_table([result])
    assert result.to_json()["llama_cpp"]["best_setting"] == "steady"


def test_rows_are_chosen_by_name():
    rows = choose_rows(["INT8,small", "int8"], "other")
    assert [(row.name, row.model) for row in rows] == [("int8", "other"), ("small", SMALL_MODEL)]
    with pytest.raises(UsageError, match="int4-g32"):
        choose_rows(["int5"], "other")


def test_a_worker_keeps_its_state_and_reports_its_own_death():
    with Worker("collections:deque", [1]) as worker:
        worker.call("append", 2)
        assert list(worker.call("copy")) == [1, 2]
    with pytest.raises(RunError, match="status 3"), Worker("os:_exit", 3):
        pass


def test_llama_cpp_computes_the_same_model_only_with_the_permutation(tiny, tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    from benchmarks import gguf_files

    model = str(tiny("llama"))
    files = gguf_files.GgufFiles(model, tmp_path / "right")
    files.verify()
    sizes = [files.path(kind).stat().st_size for kind in ("Q4_0", "Q8_0", "F16")]
    assert sizes == sorted(set(sizes))

    monkeypatch.setattr(gguf_files, "interleave_rotary_pairs", lambda tensor, head_dim: tensor)
    with pytest.raises(RunError, match="differ from transformers"):
        gguf_files.GgufFiles(model, tmp_path / "wrong").verify()


@pytest.mark.parametrize("flash", [True, False])
def test_saved_and_rewound_contexts_continue_as_a_fresh_one(tiny, tmp_path, flash):
    pytest.importorskip("llama_cpp")
    from benchmarks.gguf_files import GgufFiles
    from benchmarks.llama_context import LlamaContext, LlamaModel

    model = LlamaModel(GgufFiles(str(tiny("llama")), tmp_path).path("F16"))
    prompt = list(range(10, 50))
    for _ in ("writes the file", "reads it"):
        context = LlamaContext(model, length=64, sequences=3, threads=1, flash=flash)
        expected = [context.prefill([*prompt, token]) for token in (3, 4, 5)]
        context.fill(prompt, tmp_path / "prompt.kv")
        assert context.step([3, 4, 5]) == expected
        context.rewind(len(prompt))
        assert context.step([5, 4, 3]) == expected[::-1]


@pytest.mark.full
def test_both_engines_give_one_perplexity_for_unquantized_weights(tiny, tmp_path):
    pytest.importorskip("llama_cpp")
    text, output = tmp_path / "text", tmp_path / "result.json"
    text.write_text(" ".join(map(str, range(400))))
    arguments = ["--rows", "16-bit", "batch", "--repeats", 2, "--model", tiny("llama")]
    arguments += ["--text", text, "--windows", 1, "--cache", tmp_path, "--output", output]
    assert main(list(map(str, arguments))) == 0
    single, batch = json.loads(output.read_text())["rows"]
    expected = single["llama_cpp"]["perplexity"]
    assert single["xrun"]["perplexity"] == pytest.approx(expected, rel=0.02)
    assert [len(rates) for rates in batch["llama_cpp"]["turns"].values()] == [2, 2]
