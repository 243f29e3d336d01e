"""In float32, xrun computes what transformers computes."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.drive import answer, assert_same_logits, logits, prompt, start
from tests.oracle import reference_logits, reference_tokens
from tests.tiny import FAMILIES, edit_config, to_old_layout

BACKENDS = ["sycl", "torch"]


def assert_matches(folder, length=150, count=12, **options):
    engine, tokens = start(folder, **options), prompt(length)
    assert_same_logits(logits(engine, tokens), reference_logits(folder, tokens))
    assert answer(engine, tokens, count) == reference_tokens(folder, tokens, count)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tiny, family, backend):
    assert_matches(tiny(family), backend=backend)


@pytest.mark.parametrize("backend", ["sycl", pytest.param("torch", marks=pytest.mark.full)])
def test_smollm2(smol, backend):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokens = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        messages, add_generation_prompt=True
    )["input_ids"]
    engine = start(smol, backend=backend)
    assert_same_logits(logits(engine, tokens), reference_logits(smol, tokens))
    assert answer(engine, tokens, 10) == reference_tokens(smol, tokens, 10)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sizes_that_fit_no_block_with_every_bias(tiny, backend):
    sizes = {"hidden_size": 75, "intermediate_size": 101, "head_dim": 24}
    assert_matches(tiny("llama", **sizes, attention_bias=True, mlp_bias=True), backend=backend)


def test_linear_rotary_scaling(tiny):
    rope = {"rope_type": "linear", "rope_theta": 20000.0, "factor": 3.0}
    assert_matches(tiny("llama", rope_parameters=rope))


def test_shards(tiny):
    folder = tiny("llama", max_shard_size="300KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_matches(folder)


@pytest.mark.parametrize(
    ("family", "type_key"), [("llama", "type"), ("llama3", "rope_type"), ("yarn", "type")]
)
def test_old_config_layouts_agree_at_position_2000(tiny, tmp_path, family, type_key):
    old = to_old_layout(shutil.copytree(tiny(family), tmp_path / "old"), type_key=type_key)
    tokens = prompt(2001)
    found = logits(start(old, max_model_len=2048), tokens)
    assert_same_logits(found[-4:], reference_logits(tiny(family), tokens)[-4:], 5e-4)


def test_a_head_on_disk_is_used_although_the_config_says_tied(tiny, tmp_path):
    folder = edit_config(shutil.copytree(tiny("qwen3"), tmp_path / "m"), tie_word_embeddings=True)
    tokens = prompt(9)
    assert_same_logits(logits(start(folder), tokens), reference_logits(tiny("qwen3"), tokens))


def test_saved_rotary_tables_are_ignored(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "m")
    tensors = load_file(tiny("llama") / "model.safetensors")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    save_file(tensors, folder / "model.safetensors")
    tokens = prompt(9)
    assert_same_logits(logits(start(folder), tokens), reference_logits(tiny("llama"), tokens))


def test_a_tied_table_may_be_stored_as_the_head(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "m")
    tensors = load_file(tiny("llama") / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, folder / "model.safetensors")
    tokens = prompt(9)
    assert_same_logits(logits(start(folder), tokens), reference_logits(tiny("llama"), tokens))
