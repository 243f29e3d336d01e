"""Experts and shards in every weight format, against the libraries' own dequantized weights."""

import pytest
import torch

from tests.support import exports
from tests.support.drive import assert_gives_reference, logits, prompt
from tests.support.exports import auto_round, compressed, fp8_blocks, gptq_with_activation_order
from tests.support.oracle import reference_logits
from tests.support.tiny_configs import FAMILIES

SMALL = {"dtype": torch.bfloat16, "num_hidden_layers": 1, "num_attention_heads": 4}
# Four ranks cut groups of 128 in halves here, and three at 256.
MOE = SMALL | {"family": "qwen3_moe", "num_experts": 4, "hidden_size": 256}
# Shares of 96 and 128 columns. Groups of 96 and 48 divide 384.
NARROW = MOE | {"moe_intermediate_size": 384}
HYBRID = {"family": "qwen3_5_moe", "dtype": torch.bfloat16}
NEXT = HYBRID | {"family": "qwen3_next"}
MIXTRAL, GRANITE = (HYBRID | {"family": family} for family in ("mixtral", "granitemoe"))
# Heads of 64 in groups of 128, with biases.
DENSE = {"family": "qwen2", "dtype": torch.bfloat16, "vocab_size": 512}
UNTIED = {"family": "qwen3", "dtype": torch.bfloat16, "vocab_size": 512}
# Heads that start within a block.
UNALIGNED = DENSE | {"head_dim": 48, "num_attention_heads": 8}
SPLITS = [(1, False), (3, False), (4, False), (3, True)]
MIXED = {
    f"model.layers.0.mlp.experts.{number}.{module}": changes
    for number in range(4)
    for module, changes in [("up_proj", {"bits": 8}), ("down_proj", {"group_size": 32})]
}


def fused_fp8(source, folder):
    return fp8_blocks(exports.fused(source, folder / "fused"), folder)


ASYMMETRIC = {"num_bits": 4, "symmetric": False}
QUICK = ("auto-round", "group-48", "fp8-fused")
# By name: its backend in the quick tier or beside SYCL; the exporter, its source and its settings.
CASES = {
    "auto-round": ("sycl", auto_round, MOE, {}),
    "auto-round-narrow": (None, auto_round, NARROW, {"sym": False}),
    "auto-round-hybrid": (None, auto_round, HYBRID, {"disable_model_free": False}),
    "auto-round-8-channel": (None, auto_round, NARROW, {"bits": 8, "group_size": -1}),
    "auto-round-mixed": (None, auto_round, NARROW, {"layer_config": MIXED}),
    "auto-round-dense": (None, auto_round, DENSE, {"format": "auto_gptq", "sym": False}),
    "auto-round-head": (None, auto_round, UNTIED, {"quant_lm_head": True}),
    "auto-round-unaligned": ("torch", auto_round, UNALIGNED, {"sym": False}),
    "group-96": (None, auto_round, NARROW, {"group_size": 96}),
    "group-48": ("torch", auto_round, NARROW, {"group_size": 48}),
    "act-order": ("sycl", gptq_with_activation_order, NARROW, {"shared": False}),
    "act-order-dense": (None, gptq_with_activation_order, DENSE, {"sym": False, "group_size": 32}),
    "awq": ("torch", auto_round, NARROW, {"format": "auto_awq", "sym": False}),
    "packed": ("torch", compressed, NARROW, ASYMMETRIC | {"group_size": 128}),
    "packed-hybrid": (None, compressed, HYBRID, ASYMMETRIC | {"group_size": 64}),
    "packed-shuffled": (None, compressed, NARROW, ASYMMETRIC | {"group_size": 64, "shuffle": True}),
    "int8-channel": (None, compressed, NARROW, {"preset": "W8A8"}),
    "fp8-tensor": (None, compressed, NARROW, {"preset": "FP8"}),
    "fp8-channel": (None, compressed, HYBRID, {"preset": "FP8_DYNAMIC"}),
    "fp8-block": (None, compressed, NARROW, {"preset": "FP8_BLOCK"}),
    "fp8-transformers": (None, fp8_blocks, MOE, {}),
    "fp8-transformers-hybrid": (None, fp8_blocks, HYBRID, {}),
    "fp8-fused": ("sycl", fused_fp8, MOE, {}),
    "next-auto-round": ("torch", auto_round, NEXT, {"disable_model_free": False}),
    "next-auto-round-loaded": (None, auto_round, NEXT, {"sym": False}),
    "next-awq": (None, auto_round, NEXT, {"format": "auto_awq", "sym": False}),
    "next-act-order": (None, gptq_with_activation_order, NEXT, {"shared": False}),
    "next-packed": (None, compressed, NEXT, ASYMMETRIC | {"group_size": 64}),
    "next-fp8": ("torch", fp8_blocks, NEXT, {}),
    "mixtral-auto-round": (None, auto_round, MIXTRAL, {"disable_model_free": False}),
    "mixtral-fp8": (None, fp8_blocks, MIXTRAL, {}),
    "granite-auto-round": (None, auto_round, GRANITE, {}),
    "granite-fp8": (None, fused_fp8, GRANITE, {}),
}


def on_each_backend():
    for name, (first, *case) in CASES.items():
        for backend in {first or "sycl", "sycl"}:
            marks = () if name in QUICK and backend == first else pytest.mark.full
            yield pytest.param(*case, backend, id=f"{name}-{backend}", marks=marks)


@pytest.mark.parametrize(
    ("export", "source", "settings", "backend"), sorted(on_each_backend(), key=lambda x: x.id)
)
def test_an_export(tiny, tmp_path, on_ranks, export, source, settings, backend):
    folder, reference = export(tiny(**source), tmp_path, **settings)
    for ranks, apart in SPLITS[
        : None if "num_experts_per_tok" in FAMILIES[source["family"]] else -1
    ]:
        engine = on_ranks(folder, ranks, enable_expert_parallel=apart, backend=backend)
        assert_gives_reference(engine, reference, count=4)
        engine.close()
    # Or an export that left them alone would pass.
    formats = [y for x, y in engine.plan.weight_formats.items() if x.endswith(("down_proj", "w2"))]
    assert formats
    assert all(format.startswith(("int", "fp8")) for format in formats), formats


@pytest.mark.parametrize(
    ("quantization", "backend"),
    [
        ("int4", "torch"),
        pytest.param("fp8", "sycl", marks=pytest.mark.full),
        pytest.param("int4", "sycl", marks=pytest.mark.full),
        pytest.param("int8", "sycl", marks=pytest.mark.full),
    ],
)
def test_quantizing_at_load(tiny, on_ranks, quantization, backend):
    """Each rank quantizes and saves its own shard. Every split errs as much as one rank does."""
    folder, tokens, errors = tiny(**NARROW), prompt(60), []
    expected = reference_logits(folder, tokens)
    for ranks, apart in [(1, False), (4, False), (4, True), (4, False)]:
        options = {"enable_expert_parallel": apart, "backend": backend, "dtype": "bfloat16"}
        found = logits(on_ranks(folder, ranks, quantization=quantization, **options), tokens)
        # The median row, since a close call of the router changes a few rows wholly.
        errors.append(float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median()))
    assert 1e-3 < errors[0] < {"int4": 0.35, "int8": 0.04, "fp8": 0.1}[quantization]
    assert errors == pytest.approx(errors[:1] * 4, rel=0.15)
    assert errors[3] == errors[1]  # from the saved shards
