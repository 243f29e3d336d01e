"""Quantizing at load."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.support.drive import logits, prompt, start
from tests.support.oracle import reference_logits


def plain_rounding(weight, bits, group):
    """The textbook way: each group's largest magnitude meets the largest code."""
    groups, top = weight.unflatten(1, (-1, group)), 2 ** (bits - 1) - 1
    step = groups.abs().amax(2, keepdim=True) / top
    return ((groups / step).round() * step).flatten(1)


@pytest.mark.parametrize("backend", ["sycl", "torch"])
@pytest.mark.parametrize(("bits", "share"), [(4, 0.75), (8, 1.0)])
def test_searched_scales_beat_plain_rounding(tiny, backend, bits, share):
    weight = load_file(tiny("qwen3") / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    engine = start(tiny("qwen3"), backend=backend, quantization=f"int{bits}", group_size=128)
    packed = engine.runner.program.model.layers[1].feed_forward.down.matrices[0].weight
    assert packed.nbytes == weight.numel() * (bits / 8 + 2 / 128)
    error, plain = (
        (x - weight).square().sum()
        for x in (packed.dequantize(), plain_rounding(weight, bits, 128))
    )
    assert error < share * plain


@pytest.mark.parametrize(("bits", "share"), [(4, 1.0), (8, 2.0)])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_logits_err_about_as_much_as_under_plain_rounding(tiny, tmp_path, family, bits, share):
    """At 8 bits, rounding the activations and the cache adds as much again."""
    rounded = shutil.copytree(tiny(family), tmp_path / "rounded")
    tensors = load_file(tiny(family) / "model.safetensors")
    for name, weight in tensors.items():
        if weight.ndim == 2:
            tensors[name] = plain_rounding(weight, bits if "proj" in name else 8, 64)
    save_file(tensors, rounded / "model.safetensors")
    tokens = prompt(60)
    engine = start(tiny(family), dtype="bfloat16", quantization=f"int{bits}", group_size=64)
    expected = reference_logits(tiny(family), tokens)
    plain = (reference_logits(rounded, tokens) - expected).norm()
    assert (logits(engine, tokens) - expected).norm() < share * plain
