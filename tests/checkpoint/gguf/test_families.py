"""A GGUF file gives the logits that transformers gives for its dequantized weights."""

import json

import gguf
import pytest

from tests.checkpoint.gguf.writer import IN_GGUF, write_dequantized, write_gguf
from tests.models.tiers import cases
from tests.support.drive import assert_drafts_match, assert_gives_reference, plan_for, start
from xrun.checkpoint import open_checkpoint
from xrun.cli.main import main
from xrun.errors import ModelError
from xrun.serve.staleness import file_patterns, files_stamp, full_name, is_local

# Neighbours differ, so q, k and v do, and so do the experts' gate, up and down.
MIX = ("Q4_K", "Q6_K", "IQ4_XS", "Q5_K", "Q4_0", "Q8_0", "IQ4_NL", "MXFP4", "F16")
# One family for each mapping that changes more than the config.
QUICK = ["llama3", "granitemoe", "qwen3_5_moe", "qwen3_next", "gemma3", "gemma4_moe", "gpt_oss"]
QUICK += ["qwen4_moe", "flint"]
SMALL = ("IQ3_XXS", "IQ2_S", "Q2_K", "IQ3_S", "IQ2_XS", "Q3_K", "IQ2_XXS", "IQ1_S")


@pytest.fixture
def quantized(tmp_path):
    def write(folder, types=MIX):
        path = write_gguf(folder, tmp_path / "model.gguf", types)
        return path, write_dequantized(folder, path, tmp_path / "reference")

    return write


@pytest.mark.parametrize("family", cases(QUICK, IN_GGUF))
def test_every_family(tiny, quantized, family):
    path, reference = quantized(tiny(family))
    assert_gives_reference(start(path, backend="torch"), reference)


@pytest.mark.parametrize(
    ("family", "ranks", "apart"),
    [
        ("qwen3_5_moe", 2, True),
        pytest.param("qwen3_5_moe", 2, False, marks=pytest.mark.full),
        pytest.param("qwen3_5", 2, False, marks=pytest.mark.full),
        pytest.param("granitemoe", 4, False, marks=pytest.mark.full),
    ],
)
def test_kernels_on_ranks(tiny, quantized, on_ranks, family, ranks, apart):
    path, reference = quantized(tiny(family, hidden_size=256), MIX[:3])
    assert_gives_reference(on_ranks(path, ranks, enable_expert_parallel=apart), reference)


@pytest.mark.parametrize(
    ("types", "ranks", "options"),
    [
        (SMALL[:2], 2, {"n_cpu_moe": 1, "moe_cache_mib": 1}),
        pytest.param(SMALL, 1, {}, marks=pytest.mark.full),
        pytest.param(SMALL, 2, {"enable_expert_parallel": True}, marks=pytest.mark.full),
    ],
)
def test_the_smallest_types_in_experts_on_the_host_and_on_ranks(
    tiny, quantized, on_ranks, types, ranks, options
):
    folder = tiny("qwen3_5_moe", hidden_size=256, moe_intermediate_size=256)
    path, reference = quantized(folder, types)
    assert_gives_reference(on_ranks(path, ranks, **options), reference)


def test_qwen4s_table_is_read_by_row_from_a_quantized_file(tiny, quantized):
    path, reference = quantized(tiny("qwen4_moe"), ["IQ4_NL"])
    engine = start(path, backend="torch")
    assert_gives_reference(engine, reference)
    (table,) = (x for x in gguf.GGUFReader(path).tensors if x.name.startswith("per_layer_token"))
    assert (table.tensor_type.name, engine.plan.disk_table_bytes) == ("IQ4_NL", table.n_bytes)


def test_the_mtp_head_drafts(trained, quantized):
    path, reference = quantized(trained.folder, ["Q8_0"])
    accepted = assert_drafts_match(start(path, mtp=2), reference, trained.passage[:9], 8)
    assert max(accepted) == 2


def test_a_file_without_a_head_refuses_mtp(tiny, tmp_path):
    with pytest.raises(ModelError, match="MTP"):
        plan_for(write_gguf(tiny("qwen3_5"), tmp_path / "model.gguf"), mtp=2)


def test_chat_needs_only_the_parts_of_a_split_file(tiny, tmp_path, capsys):
    def chat(model):
        words = ["--dtype", "float32", "--temperature", "0", "--max-tokens", "9", "--json"]
        assert main(["chat", "-m", str(model), "--no-stdin", *words, "Why is the sky blue?"]) == 0
        found = json.loads(capsys.readouterr().out)
        return found["text"], found["usage"]

    write_gguf(tiny("llama"), tmp_path / "model.gguf", split_max_tensors=8, small_first_shard=True)
    assert chat(tmp_path / "model-00001-of-00004.gguf") == chat(tiny("llama"))


def test_a_kept_file_is_known_by_its_place_and_watched_alone(tiny, tmp_path, monkeypatch):
    (folder := tmp_path / "m").mkdir()
    path = write_gguf(tiny("llama"), folder / "a[1]-Q8_0.gguf", ("Q8_0",))
    monkeypatch.chdir(tmp_path)
    assert full_name("./m:Q8_0") == f"{folder}:Q8_0"
    watched = file_patterns(open_checkpoint("m:Q8_0"))
    before = files_stamp(watched)
    (folder / "other.gguf").touch()
    assert (files_stamp(watched), is_local("m:Q8_0")) == (before, True)
    path.write_bytes(b"")
    assert files_stamp(watched) != before


def test_the_plan_refuses_an_unknown_pre_tokenizer(tiny, tmp_path, capsys):
    path = write_gguf(tiny("llama"), tmp_path / "a.gguf", changes={"tokenizer.ggml.pre": "new"})
    assert main(["plan", "-m", str(path)]) == 3
    assert "unknown 'new' pre-tokenizer" in capsys.readouterr().err
