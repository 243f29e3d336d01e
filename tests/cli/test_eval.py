import json
import os
import re
import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.answer.conftest import write_sentencepiece
from tests.support.oracle import reference_logits
from tests.support.tiny import CORPUS
from xrun.cli.eval import apply_changes
from xrun.cli.terminal import Terminal
from xrun.devices.device import Device
from xrun.engine.engine import Engine
from xrun.options import EngineOptions


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(CORPUS.replace("\n", "\r\n").encode("utf-16"))
    return path


@pytest.fixture(autouse=True)
def _few_timed_steps(monkeypatch):
    monkeypatch.setattr("xrun.evaluate.evaluation._TOKENS_A_TURN", 3)
    monkeypatch.setattr("xrun.evaluate.evaluation._TURNS", 2)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("weights were loaded"))


def test_an_error_about_the_window_does_not_blame_a_saved_context(xrun, text, monkeypatch):
    monkeypatch.setenv("XRUN_MAX_MODEL_LEN", "16K")
    code, _, err = xrun("eval", "--text", text, "--window", "8K")
    assert (code, "--window is 8,192" in err, "--max-model-len" in err) == (2, True, False)


def test_perplexity_is_that_of_transformers(xrun, tiny, text):
    code, out, _ = xrun("eval", "--text", text, "--window", 40, "--max-tokens", 100, "--json")
    result = json.loads(out)
    (row,) = result["results"]
    windows = torch.tensor(AutoTokenizer.from_pretrained(tiny("llama")).encode(CORPUS)[:100])
    loss = sum(
        torch.nn.functional.cross_entropy(
            reference_logits(tiny("llama"), window.tolist())[:-1], window[1:], reduction="sum"
        )
        for window in windows.split(40)
    )
    assert (code, result["window"], result["scored_tokens"]) == (0, 40, 97)
    assert row["perplexity"] == pytest.approx((loss / 97).exp().item(), rel=1e-4)
    assert row["kl_divergence"] is None
    on_disk = (tiny("llama") / "model.safetensors").stat().st_size
    assert row["weight_bytes"] == pytest.approx(on_disk, rel=0.05)


def test_a_pipe_scores_as_a_file_does(xrun, text, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, CORPUS.encode())
    os.close(writer)
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        code, piped, err = xrun("eval", "--quiet", "--json")
    named = xrun("eval", "--text", text, "--quiet", "--json")[1]
    found, expected = (re.sub(r'_per_s": [\d.]+', "", each) for each in (piped, named))
    assert (code, found, err) == (0, expected, "")


@pytest.mark.parametrize(
    ("arguments", "compared"),
    [((), ["none", "int8", "int4"]), (("-q", "fp8"), ["none", "fp8"])],
)
def test_a_first_look_needs_no_text(xrun, monkeypatch, arguments, compared):
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr("sys.stdin", nothing)
        result = json.loads(xrun("eval", "--max-tokens", 40, "--json", *arguments)[1])
    assert [row["plan"]["quantization"] for row in result["results"]] == compared
    assert (result["scored_tokens"], result["built_in_text"]) == (39, True)


def test_speed_is_that_of_the_median_step_and_groups_are_the_plans(xrun, text, monkeypatch):
    monkeypatch.setattr("xrun.evaluate.evaluation.perf_counter", count(step=0.125).__next__)
    arguments = ("-q", "int4", "--group-size", 128, "--also", "group-size=32", "--max-tokens", 9)
    heads, first, second, *_ = xrun("eval", "--text", text, *arguments)[1].splitlines()
    assert "group 96/128 " in first  # 96 divides the hidden size of 192.
    assert "group 32 " in second
    assert first[: heads.index("Tok/s") + 5].endswith(" 8.0")


def test_the_bar_ends_full(xrun, text, monkeypatch):
    bars = {}

    @contextmanager
    def progress(self, label, total, unit):
        bars[label] = total, (steps := [])
        yield steps.append

    monkeypatch.setattr(Terminal, "progress", progress)
    result = json.loads(xrun("eval", "--text", text, "--window", 50, "--json")[1])
    total, steps = bars["Scoring"]
    assert total == sum(steps) == result["scored_tokens"]


def test_rows_are_compared_with_the_reference(xrun, text):
    arguments = ("eval", "--text", text, "-q", "int8", "--against", "unquantized")
    arguments += ("--also", "quantization=int4,group-size=32", "--max-tokens", 64)
    plain, int8, int4 = json.loads(xrun(*arguments, "--json")[1])["results"]
    assert [row["plan"]["quantization"] for row in (plain, int8, int4)] == ["none", "int8", "int4"]
    assert plain["weight_bytes"] > int8["weight_bytes"] > int4["weight_bytes"]
    assert 0 < int8["kl_divergence"] < int4["kl_divergence"]
    assert int8["top1_agreement"] > int4["top1_agreement"]

    code, out, err = xrun(*arguments, "--quiet")
    _, first, _, last, _, summary = out.splitlines()
    assert (code, err) == (0, "")
    assert first.split()[-2:] == [f"{plain['perplexity']:.3f}", "reference"]
    assert last.startswith("float32, int4 weights")
    assert last.split()[-2:] == [f"{int4['kl_divergence']:.5f}", f"{int4['top1_agreement']:.1%}"]
    assert summary == "Scored 63 tokens in windows of 512."


def test_a_comparison_with_itself_is_pointed_out(xrun, text):
    code, out, err = xrun("eval", "--text", text, "--against", "unquantized", "--json")
    same = json.loads(out)["results"][1]
    assert (code, same["kl_divergence"], same["top1_agreement"]) == (0, 0, 1)
    assert "same settings as the reference" in err


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            "unquantized",
            {
                "quantization": "auto",
                "group_size": None,
                "head_dtype": "stored",
                "kv_cache_dtype": "auto",
            },
        ),
        ("KV_cache_dtype=auto, dtype=half", {"kv_cache_dtype": "auto", "dtype": "half"}),
        ("quantization=int8", {"quantization": "int8", "group_size": None}),
        ("group-size=64,quantization=int8", {"quantization": "int8", "group_size": 64}),
        ("model=B", {"model": "B", "revision": None, "quantization": "auto", "group_size": None}),
    ],
)
def test_changes_keep_the_other_options(changes, expected):
    options = EngineOptions(revision="v1", quantization="int4", group_size=32, kv_cache_dtype="fp8")
    assert apply_changes(options, changes) == replace(options, **expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--against", "int4"), "NAME=VALUE"),
        (("--also", "group-size=big"), "whole number"),
        (("--also", "dtype=int3"), "float32, not 'int3'"),
        (("--window", 1), "--window must be at least 2"),
        (("--window", "8K"), "--window is 8,192"),
        (("--max-model-len", 100), "Shorten the window"),
        (("--max-tokens", 0), "--max-tokens must be at least 2"),
        (("--text", "no such file"), "No such file"),
        (("--text", "."), "Is a directory"),
        (("--text", os.devnull), "too little text"),
    ],
)
def test_bad_input_is_refused_before_loading(xrun, text, no_loading, arguments, message):
    code, out, err = xrun("eval", "--text", text, "--quiet", *arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) <= 2


def test_another_vocabulary_is_refused(xrun, tiny, text, tmp_path, no_loading):
    other = shutil.copytree(tiny("llama"), tmp_path / "other")
    write_sentencepiece(other)
    code, _, err = xrun("eval", "--text", text, "--against", f"model={other}")
    assert code == 2
    assert "different vocabularies" in err


def test_models_that_fit_only_one_at_a_time_are_refused(xrun, text, monkeypatch, no_loading):
    alone = json.loads(xrun("plan", "--max-model-len", 512, "--max-num-seqs", 1, "--json")[1])
    monkeypatch.setattr(Device, "budget", lambda *_: alone["memory"]["total"] + 1000)
    code, _, err = xrun("eval", "--text", text, "--also", "dtype=bfloat16")
    assert code == 3
    assert "The 2 models need" in err


def test_an_overflow_exits_4_and_prints_no_figure(xrun, tiny, text, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "large")
    weights = load_file(folder / "model.safetensors")
    # The weights still fit in float16, and the values in the cache do not.
    weights["model.layers.0.self_attn.v_proj.weight"] *= 1e5
    save_file(weights, folder / "model.safetensors")
    code, out, err = xrun("eval", "--text", text, "--also", "dtype=float16", model=folder)
    assert (code, out) == (4, "")
    assert "--dtype bfloat16" in err
    assert xrun("eval", "--text", text, "--also", "dtype=bfloat16", model=folder)[0] == 0
