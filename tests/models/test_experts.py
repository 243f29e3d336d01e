"""Mixtures of experts: their options, their storage and their MTP head."""

import shutil
from itertools import product

import pytest
import torch
from safetensors.torch import save_file

from tests.models.tiers import cases
from tests.support import exports
from tests.support.drive import (
    answer_all,
    assert_drafts_match,
    assert_gives_reference,
    plan_for,
    prompt,
    request,
)
from tests.support.oracle import reference_tokens
from tests.support.tiny import edit_config
from tests.support.training import write_with_random_head
from xrun.errors import ModelError

BACKENDS = ["sycl", "torch"]


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return write_with_random_head(tmp_path_factory.mktemp("head"), "qwen3_5_moe")


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_topk_prob": False},
        {"mlp_only_layers": [0], "attention_bias": True, "tie_word_embeddings": True},
        {"decoder_sparse_step": 2, "num_experts_per_tok": 6},
        {"num_experts": 131, "num_experts_per_tok": 8, "moe_intermediate_size": 40},
        {"hidden_size": 76, "moe_intermediate_size": 100, "num_experts_per_tok": 1},
    ],
    ids="-".join,
)
@pytest.mark.full
def test_each_option_of_the_config(tiny, on_ranks, changes):
    folder = tiny("qwen3_moe", **{"moe_intermediate_size": 64} | changes)
    for ranks, apart in [(1, False), (2, False), (2, True)]:
        assert_gives_reference(on_ranks(folder, ranks, enable_expert_parallel=apart), folder)


@pytest.mark.parametrize(("idle", "backend"), cases([(1, "sycl")], product((0, 1), BACKENDS)))
def test_no_token_reaches_the_experts_of_a_rank(tiny, tmp_path, on_ranks, idle, backend):
    """Tokens share a large first channel, which routers hold against three of the experts."""
    folder = shutil.copytree(tiny("qwen3_moe"), tmp_path / "m")
    tensors, unused = exports.read_tensors(folder), range(3 * idle, 3 * idle + 3)
    tensors["model.embed_tokens.weight"][:, 0] = 30
    for layer in ("model.layers.0", "model.layers.1"):
        tensors[f"{layer}.post_attention_layernorm.weight"][0] = 1
        tensors[f"{layer}.mlp.gate.weight"][unused, 0] = -5
        for expert in unused:  # It would show if either side read them.
            tensors[f"{layer}.mlp.experts.{expert}.down_proj.weight"].fill_(torch.nan)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    engine = on_ranks(folder, 2, enable_expert_parallel=True, backend=backend)
    assert_gives_reference(engine, folder)


@pytest.mark.parametrize("family", cases(["qwen3_moe"], ["qwen3_5_moe"]))
def test_a_batch_with_padding_rows_and_rejected_drafts(tiny, on_ranks, family):
    ngram = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    options = {"max_num_seqs": 20, "speculative_config": ngram, "enable_expert_parallel": True}
    prompts = [prompt(2 + number, vocabulary=9) for number in range(17)]
    found = answer_all(on_ranks(tiny(family), 2, **options), [request(x, 3) for x in prompts])
    assert found == [reference_tokens(tiny(family), x, 3) for x in prompts]


@pytest.mark.parametrize(("ranks", "apart"), cases([(4, True)], [(1, False), (3, False)]))
@pytest.mark.parametrize("family", cases(["qwen3_moe"], ["qwen3_5_moe"]))
def test_fused_experts(tiny, tmp_path, on_ranks, family, ranks, apart):
    folder = exports.fused(tiny(family), tmp_path / "m")
    assert not [name for name in exports.read_tensors(folder) if "experts.0." in name]
    assert_gives_reference(on_ranks(folder, ranks, enable_expert_parallel=apart), tiny(family))


@pytest.mark.parametrize(
    ("family", "released", "in_memory"),
    [
        ("mixtral", "block_sparse_moe.experts.5.w3.weight", "mlp.experts.gate_up_proj"),
        ("granitemoe", "block_sparse_moe.input_linear.weight", "block_sparse_moe.router.weight"),
    ],
)
def test_the_names_of_the_releases_and_of_transformers(
    tiny, tmp_path, on_ranks, family, released, in_memory
):
    for folder, name in (
        (tiny(family), released),
        (exports.fused(tiny(family), tmp_path / "m"), in_memory),
    ):
        assert f"model.layers.0.{name}" in exports.read_tensors(folder)
        assert_gives_reference(on_ranks(folder, 1), tiny(family))


def test_fused_experts_of_another_count_are_refused(tiny, tmp_path):
    folder = exports.fused(tiny("qwen3_moe"), tmp_path / "m")
    tensors = exports.read_tensors(folder)
    name = "model.layers.1.mlp.experts.down_proj"
    save_file(tensors | {name: tensors[name][:5].clone()}, folder / "model.safetensors")
    with pytest.raises(ModelError, match=rf"{name} in shape \[5, 128, 768\].*6 experts"):
        plan_for(folder)


def test_more_choices_than_experts_are_refused(tiny, tmp_path):
    folder = edit_config(shutil.copytree(tiny("qwen3_moe"), tmp_path / "m"), num_experts_per_tok=7)
    with pytest.raises(ModelError, match="7 of 6 experts"):
        plan_for(folder)


@pytest.mark.parametrize(
    ("ranks", "apart", "backend"),
    cases([(2, False, "sycl")], [(1, False, "sycl"), (4, True, "sycl"), (2, True, "torch")]),
)
def test_an_mtp_head_with_experts(with_head, on_ranks, ranks, apart, backend):
    engine = on_ranks(with_head, ranks, mtp=2, enable_expert_parallel=apart, backend=backend)
    assert_drafts_match(engine, with_head, prompt(20), 2)
    assert_gives_reference(engine, with_head)


@pytest.mark.parametrize("ranks", [1, 2])
def test_qwen3_next_drafts_as_qwen3_5_does(with_head, tiny, tmp_path, on_ranks, ranks):
    """transformers has no head for it, so this is a Qwen3.5 in Qwen3-Next's layout."""
    folder, tensors = (
        shutil.copytree(tiny("qwen3_next"), tmp_path / "m"),
        exports.read_tensors(with_head),
    )
    name = "model.layers.0.linear_attn.in_proj"
    qkv, z, b, a = (tensors.pop(f"{name}_{x}.weight") for x in ("qkv", "z", "b", "a"))
    for fused, parts in ("qkvz", (*qkv.split([256, 256, 512]), z)), ("ba", (b, a)):
        by_key_head = torch.cat([part.unflatten(0, (2, -1)) for part in parts], 1)
        tensors[f"{name}_{fused}.weight"] = by_key_head.flatten(0, 1)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assert_drafts_match(on_ranks(folder, ranks, mtp=2), with_head, prompt(20), 2)
