"""In float32, xrun computes what transformers computes."""

import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.tiers import cases
from tests.support.drive import answer, assert_same_logits, logits, plan_for, prompt, start
from tests.support.oracle import reference_logits, reference_tokens
from tests.support.tiny import edit_config, to_old_layout
from tests.support.tiny_configs import FAMILIES
from xrun.errors import ModelError

BACKENDS = ["sycl", "torch"]
# Each family once. These run the kernels that no earlier one of them runs.
ON_SYCL = ("llama", "qwen3_moe", "qwen3_5", "gemma4", "gpt_oss", "qwen4_moe", "hunyuan_vl")
ON_SYCL += ("flint",)
ONCE = [(family, "sycl" if family in ON_SYCL else "torch") for family in FAMILIES]


def assert_matches(folder, length=150, count=12, **options):
    engine, tokens = start(folder, **options), prompt(length)
    assert_same_logits(logits(engine, tokens), reference_logits(folder, tokens))
    assert answer(engine, tokens, count) == reference_tokens(folder, tokens, count)


@pytest.mark.parametrize(("family", "backend"), cases(ONCE, product(FAMILIES, BACKENDS)))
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


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("smollm3", {"no_rope_layers": [1, 1]}),
        ("granite", {"embedding_multiplier": 1.0}),
        ("granite", {"attention_multiplier": 64**-0.5}),
        ("granite", {"residual_multiplier": 1.0}),
        ("granite", {"logits_scaling": 1.0}),
        ("granite", {"rms_norm_eps": 0.01 * 0.22**2}),  # as if it were not scaled with the stream
        ("qwen3_next", {"norm_topk_prob": False}),
    ],
    ids="".join,
)
def test_the_tolerance_shows_a_dropped_setting(tiny, tmp_path, family, fault):
    folder, tokens = edit_config(shutil.copytree(tiny(family), tmp_path / "m"), **fault), prompt(20)
    found = logits(start(folder, backend="torch"), tokens)
    assert_same_logits(found, reference_logits(folder, tokens))
    with pytest.raises(AssertionError):
        assert_same_logits(found, reference_logits(tiny(family), tokens), 0.01)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smollm3", {"no_rope_layers": [0, 0], "attention_bias": True, "mlp_bias": True}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3_next", {"mlp_only_layers": [0], "attention_bias": True}),
        ("qwen3_next", {"decoder_sparse_step": 2, "linear_value_head_dim": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_options_of_the_config(tiny, family, changes):
    assert_matches(tiny(family, **changes), length=30, count=3, backend="torch")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("smollm3", "no_rope_layers", [1]),
        ("granite", "residual_multiplier", 0.0),
        ("granite", "logits_scaling", -6.0),
        ("granitemoe", "embedding_multiplier", 1e308),
        ("granitemoe", "attention_multiplier", float("nan")),
    ],
)
def test_unusable_settings_are_refused_by_name(tiny, tmp_path, family, key, value):
    with pytest.raises(ModelError, match=key):
        plan_for(edit_config(shutil.copytree(tiny(family), tmp_path / "m"), **{key: value}))


def test_linear_rotary_scaling(tiny):
    rope = {"rope_type": "linear", "rope_theta": 20000.0, "factor": 3.0}
    assert_matches(tiny("llama", rope_parameters=rope))


def test_shards(tiny):
    folder = tiny("llama", max_shard_size="300KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert_matches(folder)


@pytest.mark.parametrize(
    ("family", "type_key"), cases([("yarn", "type")], [("llama", "type"), ("llama3", "rope_type")])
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
