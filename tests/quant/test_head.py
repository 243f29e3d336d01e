"""--head-dtype, and what else a quantized model quantizes by default."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.cli.conftest import xrun  # noqa: F401
from tests.support import exports
from tests.support.drive import answer, assert_same_logits, logits, plan_for, prompt, start
from tests.support.oracle import reference_logits
from tests.support.tiny import CORPUS
from xrun.quant.packing import Packing

INT8 = {"head_dtype": "int8"}


def head_of(runner):
    model = runner.program.model
    return model.lm_head.matrices[0].weight.dequantize()[: len(model.own_tokens)]


def assert_only_the_head_is_rounded(engine, reference, name, folder):
    """Against transformers, with the rounded table in place of the stored one."""
    tensors = load_file(reference / "model.safetensors")
    stored = tensors[name]
    tensors[name] = head_of(engine.runner)[:, : stored.shape[1]].contiguous()
    assert 0 < (tensors[name] - stored).abs().max() < stored.abs().max() / 200
    save_file(tensors, shutil.copytree(reference, folder) / "model.safetensors")
    assert_same_logits(logits(engine, prompt(40)), reference_logits(folder, prompt(40)))


@pytest.mark.parametrize("tied", [False, True])
def test_an_unquantized_checkpoint(tiny, tmp_path, tied):
    source = tiny("llama", tie_word_embeddings=tied)
    name = "model.embed_tokens.weight" if tied else "lm_head.weight"
    assert_only_the_head_is_rounded(start(source, **INT8), source, name, tmp_path / "rounded")


def test_a_quantized_checkpoint(tiny, tmp_path):
    source = tiny("qwen3", tie_word_embeddings=False)
    folder, reference = exports.compressed(source, tmp_path / "int4", preset="W4A16")
    engine = start(folder, backend="torch", **INT8)
    assert_only_the_head_is_rounded(engine, reference, "lm_head.weight", tmp_path / "rounded")


def test_a_head_that_is_quantized_anyway_stays_as_it_is(tiny, tmp_path):
    source = tiny("qwen3", tie_word_embeddings=False)
    folder, _ = exports.compressed(source, tmp_path / "int4", preset="W4A16", ignore="embed")
    plain, asked = plan_for(folder), plan_for(folder, **INT8)
    assert "stored as int4" in asked.notes[0]
    assert (asked.weight_formats, asked.int8_head) == (plain.weight_formats, False)
    assert not plan_for(tiny("llama"), quantization="int4", **INT8).int8_head


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"dtype": "bfloat16"}, "int8"),
        ({"dtype": "bfloat16", "head_dtype": "stored"}, "bfloat16"),
        ({"dtype": "float32"}, "float32"),
    ],
)
def test_a_quantized_checkpoints_head_becomes_int8_by_default(tiny, tmp_path, options, kind):
    source = tiny("qwen3", tie_word_embeddings=False)
    folder, _ = exports.compressed(source, tmp_path / "int4", preset="W4A16")
    assert plan_for(folder, **options).weight_formats["lm_head"].split()[0] == kind


def test_a_head_stays_as_stored_in_an_unquantized_model_or_on_request(tiny):
    folder = tiny("llama", tie_word_embeddings=False)
    plain = plan_for(folder, dtype="bfloat16")
    asked = plan_for(folder, dtype="bfloat16", quantization="int4", head_dtype="stored")
    assert plain.weight_formats["lm_head"] == asked.weight_formats["lm_head"] == "bfloat16"


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"quantization": "int8"}, "int4"),
        ({"quantization": "int8", "speculative_config": {"quantization": "none"}}, "int8"),
        ({"quantization": "int8", "dtype": "float32"}, "int8"),
        ({}, "bfloat16"),
    ],
)
def test_a_quantized_models_mtp_head_becomes_int4(trained, options, kind):
    formats = plan_for(trained.folder, **{"dtype": "bfloat16"} | options).weight_formats
    assert formats["mtp.layers.0.mlp.gate_proj"].split()[0] == kind


def test_the_second_load_quantizes_nothing(tiny, monkeypatch):
    first, run = start(tiny("llama"), backend="torch", **INT8), Packing.run
    monkeypatch.setattr(Packing, "run", lambda job, *rest: job.quantizes or run(job, *rest))
    assert head_of(start(tiny("llama"), backend="torch", **INT8).runner).equal(
        head_of(first.runner)
    )


def test_ranks_draft_with_the_4_bit_copy(trained, on_ranks):
    engine = on_ranks(trained.folder, 2, dtype="bfloat16", backend="torch", **INT8)
    formats = engine.plan.weight_formats
    assert (formats["lm_head"][:4], formats["lm_head (draft copy)"][:4]) == ("int8", "int4")
    assert answer(engine, trained.passage[:20], 12) == list(trained.passage[20:32])


def test_eval_says_that_a_quantized_checkpoint_has_no_unquantized_form(xrun, tiny, tmp_path):  # noqa: F811
    source = tiny("qwen3", tie_word_embeddings=False)
    folder, _ = exports.compressed(source, tmp_path / "int4", preset="W4A16")
    words = ["--max-tokens", 16, "--window", 64, "--dtype", "bfloat16", "--against", "unquantized"]
    assert "--against model=SOURCE" in xrun("eval", *words, model=folder)[2]


def test_the_plan_and_eval_name_it(xrun, tmp_path):  # noqa: F811
    assert "the output head becomes int8" in xrun("plan", "--head-dtype", "INT8")[1]
    (text := tmp_path / "text").write_text(CORPUS)
    words = ["--text", text, "--window", 64, "--max-tokens", 64, "--json", "--head-dtype", "int8"]
    _, out, _ = xrun("eval", *words, "--against", "unquantized", "--also", "head-dtype=auto")
    reference, rounded, plain = json.loads(out)["results"]
    assert rounded["settings"] == reference["settings"] + ", int8 head"
    assert plain["kl_divergence"] < 1e-9 < rounded["kl_divergence"] < 0.01
