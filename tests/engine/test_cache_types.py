"""FP8 and integer caches, and values beyond the range of a type."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.drive import answer, full_but, logits, plan_for, prompt, start
from tests.support.oracle import reference_logits
from tests.support.tiny_configs import FAMILIES
from xrun.cli.main import main


def rescaled(source, folder, **factors):
    """A copy with each tensor whose name holds a key multiplied by its factor."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    for part, factor in factors.items():
        tensors |= {name: tensor * factor for name, tensor in tensors.items() if part in name}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(
    ("cache", "share"), [("fp8", 0.5), ("fp8_e5m2", 0.5), ("int8", 0.5), ("int4", 0.25)]
)
def test_scales_add_little_to_a_small_cache(tiny, family, cache, share):
    small, usual = (
        plan_for(tiny(family), dtype="bfloat16", kv_cache_dtype=each).memory.kv_cache
        for each in (cache, "auto")
    )
    assert share < small / usual <= share + 0.05


@pytest.mark.parametrize("backend", ["sycl", "torch"])
@pytest.mark.parametrize("factor", [2.0**14, 2.0**-14])
def test_keys_and_values_beyond_e4m3s_range_lose_nothing(tiny, tmp_path, backend, factor):
    """The rescaled model computes the same function."""
    factors = {"k_proj": factor, "q_proj": 1 / factor, "v_proj": factor, "o_proj": 1 / factor}
    tokens = prompt(80)
    expected = reference_logits(tiny("llama"), tokens)
    usual, extreme = (
        (logits(start(folder, kv_cache_dtype="fp8", backend=backend), tokens) - expected).norm()
        for folder in (tiny("llama"), rescaled(tiny("llama"), tmp_path / "model", **factors))
    )
    assert 0 < extreme < 1.01 * usual < 0.2 * expected.norm()


@pytest.mark.parametrize("cache", ["fp8", "int8", "int4"])
def test_the_current_chunk_is_read_back_from_the_cache(tiny, cache):
    whole, single = (
        logits(start(tiny("llama"), kv_cache_dtype=cache, max_num_batched_tokens=rows), prompt(30))
        for rows in (32, 1)
    )
    exact = reference_logits(tiny("llama"), prompt(30))
    assert (whole - single).norm() < 0.1 * (whole - exact).norm()


@pytest.mark.parametrize("backend", ["sycl", "torch"])
@pytest.mark.parametrize("family", full_but(["llama", "gpt_oss"], FAMILIES))
def test_integer_caches_stay_near_transformers(tiny, family, backend):
    """Four more bits round sixteen times as finely, and FP8 has three bits after its point."""
    # This prompt meets a near tie between two of Granite's experts, so it takes them all.
    sizes = {"num_experts_per_tok": 6} if family == "granitemoe" else {}
    folder, tokens = tiny(family, **sizes), prompt(80)
    expected = reference_logits(folder, tokens)
    fp8, int8, int4 = (
        (logits(start(folder, kv_cache_dtype=cache, backend=backend), tokens) - expected)
        .norm(dim=1)
        .median()
        for cache in ("fp8", "int8", "int4")
    )
    assert 0 < int8 < 0.4 * fp8
    assert int4 < 24 * int8


@pytest.mark.parametrize("cache", ["int8", "int4"])
def test_drafts_keep_an_integer_caches_tokens(trained, cache):
    plain, drafted = (start(trained.folder, kv_cache_dtype=cache, mtp=count) for count in (0, 3))
    tokens = trained.passage[:30]
    assert answer(drafted, tokens, 20) == answer(plain, tokens, 20) == trained.passage[30:50]


def chat(capsys, folder, *options):
    capsys.readouterr()
    fixed = ["--temperature", "0", "--max-tokens", "12", "--no-stdin", "--quiet"]
    return main(["chat", "-m", str(folder), *fixed, *options, "Hello"]), *capsys.readouterr()


@pytest.mark.parametrize("backend", ["sycl", "torch"])
@pytest.mark.parametrize(
    "factors",
    [
        {"k_proj": 2.0**17, "q_proj": 2.0**-17},  # The cache overflows.
        {"up_proj": 2.0**20, "down_proj": 2.0**-20},  # The weights do.
    ],
)
def test_float16_overflow_exits_4_and_suggests_bfloat16(tiny, tmp_path, capsys, factors, backend):
    folder = rescaled(tiny("llama"), tmp_path / "model", **factors)
    code, out, err = chat(capsys, folder, "--dtype", "half", "--backend", backend)
    assert (code, out.strip()) == (4, "")
    assert "--dtype bfloat16" in err
    healthy = chat(capsys, tiny("llama"), "--dtype", "bfloat16", "--backend", backend)
    assert chat(capsys, folder, "--dtype", "bfloat16", "--backend", backend) == healthy


def test_activations_beyond_float16_do_no_harm(tiny, tmp_path):
    half = tiny("llama", dtype=torch.float16)
    factors = {"embed_tokens": 2.0**14, "o_proj": 2.0**14, "down_proj": 2.0**14}
    folder = rescaled(half, tmp_path / "model", **factors)
    found, expected = (
        logits(start(folder, dtype="half"), prompt(30)),
        reference_logits(folder, prompt(30)),
    )
    assert (found - expected).norm() < 0.01 * expected.norm()
