"""Checkpoints from the real quantizers give what those libraries' own dequantized weights give."""

import re

import pytest
import torch
from safetensors.torch import save_file

from tests.support import drive, exports
from tests.support.exports import auto_round, compressed, fp8_blocks, gptq_with_activation_order
from tests.support.oracle import reference_logits, reference_tokens
from tests.support.tiny import edit_config
from xrun.errors import ModelError

# Widths of 128, 256, 384 and 512, and a vocabulary that auto-round can pack.
SOURCE = {"family": "qwen3", "dtype": torch.bfloat16, "vocab_size": 512}
# A width of 192, which groups and blocks of 128 do not divide.
RAGGED = {"family": "llama", "dtype": torch.bfloat16}
BIASED = {"family": "qwen2", "dtype": torch.bfloat16}
MIXED = {
    "model.layers.0.self_attn.k_proj": {"bits": 8},
    "model.layers.0.mlp.up_proj": {"bits": 8},
    "model.layers.1.self_attn.q_proj": {"bits": 16},
    "model.layers.1.self_attn.v_proj": {"group_size": 32},
    "model.layers.1.mlp.gate_proj": {"bits": 16},
    "model.layers.1.mlp.down_proj": {"bits": 8, "group_size": 64},
}
CALIBRATION = {"dataset": [torch.arange(16)[None]], "nsamples": 1, "seqlen": 16, "batch_size": 1}
GPTQ_PACKED, GPTQMODEL, AWQ_PACKED = (
    f"auto_round:{packing}" for packing in ("auto_gptq", "gptqmodel", "auto_awq")
)


def case(name, export, source=SOURCE, *, quick=False, **settings):
    return pytest.param(export, source, settings, id=name, marks=() if quick else pytest.mark.full)


def grid():
    """Every format at every width and symmetry that it has. The group sizes take turns."""
    formats = ("auto_round", GPTQ_PACKED, GPTQMODEL, AWQ_PACKED, "auto_gptq", "auto_awq", "packed")
    for number, format in enumerate(formats):
        for turn, (bits, sym) in enumerate([(4, True), (4, False), (8, True), (8, False)]):
            group = (32, 64, 128, -1)[(number + turn) % 4]
            name = f"{format}-{bits}-{'sym' if sym else 'asym'}-g{group}"
            if format == "packed":
                yield case(name, compressed, num_bits=bits, symmetric=sym, group_size=group)
            elif bits == 4 or "awq" not in format:
                yield case(name, auto_round, format=format, bits=bits, sym=sym, group_size=group)


CASES = [
    *grid(),
    case("mixed-with-head", auto_round, quick=True, layer_config=MIXED, quant_lm_head=True),
    case("mixed-asymmetric", auto_round, layer_config=MIXED, sym=False, format=GPTQMODEL),
    case("mixed-auto_gptq", auto_round, layer_config=MIXED, format="auto_gptq"),
    case("awq", auto_round, quick=True, format="auto_awq", sym=False, group_size=64),
    case("awq-head", auto_round, format=AWQ_PACKED, sym=False, quant_lm_head=True),
    case("plain-zeros", auto_round, quick=True, format=GPTQMODEL, sym=False, group_size=32),
    case("model-free", auto_round, disable_model_free=False),
    case("model-free-asymmetric", auto_round, disable_model_free=False, sym=False),
    case("ragged-group", auto_round, RAGGED, quick=True, group_size=128),
    case("padded-group", auto_round, RAGGED, disable_model_free=False),
    case("padded-single-group", auto_round, disable_model_free=False, group_size=256, sym=False),
    case(
        "model-free-odd-head",
        auto_round,
        {"family": "llama3"},
        disable_model_free=False,
        quant_lm_head=True,
    ),
    case("ragged-group-auto_gptq", auto_round, RAGGED, format="auto_gptq", sym=False),
    case("group-96", auto_round, group_size=96),
    case("group-48", auto_round, RAGGED, group_size=48),
    case("group-256", auto_round, group_size=256),
    case("biases", auto_round, BIASED, group_size=64),
    case("float32-source", auto_round, {"family": "llama3"}),
    case("act-order", gptq_with_activation_order, quick=True, sym=False, group_size=32),
    case("act-order-8", gptq_with_activation_order, bits=8, group_size=64),
    case("act-order-unshared", gptq_with_activation_order, shared=False, group_size=32),
    case("act-order-ragged", gptq_with_activation_order, RAGGED, group_size=128),
    case("packed-head", compressed, ignore="embed", num_bits=4, symmetric=False, group_size=32),
    case(
        "packed-odd-head",
        compressed,
        {"family": "llama3", "dtype": torch.bfloat16},
        ignore="embed",
        num_bits=4,
        symmetric=False,
        group_size=64,
    ),
    case("packed-float32-scales", compressed, {"family": "llama3"}, preset="W4A16"),
    case("packed-tensor", compressed, num_bits=8, strategy="tensor"),
    case("packed-tensor-asym", compressed, num_bits=4, strategy="tensor", symmetric=False),
    case("packed-weight-order", compressed, preset="W4A16", actorder="weight"),
    case(
        "packed-act-order",
        compressed,
        quick=True,
        shuffle=True,
        num_bits=4,
        symmetric=False,
        group_size=32,
    ),
    case("int8-channel", compressed, quick=True, preset="W8A8"),
    case("int8-tensor", compressed, format="int-quantized", strategy="tensor"),
    case("int8-group-asym", compressed, format="int-quantized", group_size=64, symmetric=False),
    case("int4-unpacked", compressed, format="int-quantized", num_bits=4, group_size=32),
    case("fp8-channel", compressed, quick=True, preset="FP8_DYNAMIC"),
    case("fp8-tensor", compressed, quick=True, preset="FP8"),
    case("fp8-block", compressed, preset="FP8_BLOCK"),
    case("fp8-block-ragged", compressed, RAGGED, quick=True, preset="FP8_BLOCK"),
    # Two bands of 96 rows have the shape of one of 128 and a short one.
    case("fp8-block-96", compressed, RAGGED, preset="FP8_BLOCK", block_structure=[96, 64]),
    case(
        "int8-block",
        compressed,
        RAGGED,
        format="int-quantized",
        block_structure=[96, 64],
        strategy="block",
    ),
    case("nvfp4", compressed, quick=True, preset="NVFP4A16"),
    case("nvfp4-activations", compressed, preset="NVFP4"),
    case("fp8-group", compressed, type="float", group_size=64),
    case("fp8-transformers", fp8_blocks, quick=True),
    case("fp8-transformers-bf16-scales", fp8_blocks, scale_dtype=torch.bfloat16),
    case("fp8-transformers-64", fp8_blocks, RAGGED, block=(64, 64)),
    case("fp8-auto-round", auto_round, scheme="FP8_BLOCK", format="fp8"),
    case("fp8-auto-round-packing", auto_round, scheme="FP8_BLOCK"),
]


@pytest.mark.parametrize(("export", "source", "settings"), CASES)
def test_an_export_gives_its_librarys_tokens(tiny, tmp_path, export, source, settings):
    folder, reference = export(tiny(**source), tmp_path, **settings)
    prompt = drive.prompt(40)
    expected = reference_logits(reference, prompt)
    # Or an export that quantized nothing would pass.
    assert exports.read_tensors(folder).keys() != exports.read_tensors(tiny(**source)).keys()
    assert not torch.allclose(expected, reference_logits(tiny(**source), prompt), atol=1e-2)
    engine = drive.start(folder)
    drive.assert_same_logits(drive.logits(engine, prompt), expected)
    assert drive.answer(engine, prompt, 12) == reference_tokens(reference, prompt, 12)


def test_modelopts_nvfp4_multiplies_by_the_matrixs_scale(tiny, tmp_path):
    folder, reference = compressed(tiny("qwen3_moe"), tmp_path, preset="NVFP4A16")
    tensors = {}
    for name, x in exports.read_tensors(folder).items():
        module, _, kind = name.rpartition(".")
        if kind == "weight_global_scale":
            tensors |= {f"{module}.weight_scale_2": 1 / x[0], f"{module}.input_scale": x[0].clone()}
        else:
            tensors[name.removesuffix("_packed")] = x
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    engine = drive.start(folder, backend="torch", quantization="modelopt_fp4")
    drive.assert_gives_reference(engine, reference)
    assert engine.plan.memory.weights < 1.05 * (folder / "model.safetensors").stat().st_size


def refusal(name, words, export, *, quick=False, **settings):
    if export is auto_round:
        settings["dequantize"] = False
    return pytest.param(export, settings, words, id=name, marks=() if quick else pytest.mark.full)


@pytest.mark.parametrize(
    ("export", "settings", "words"),
    [
        refusal("auto-round-2", "2.bit", auto_round, quick=True, bits=2),
        refusal("auto-round-3", "3.bit", auto_round, bits=3),
        refusal("gptq-3", "3.bit", auto_round, bits=3, format="auto_gptq"),
        refusal("awq-6", "6.bit", auto_round, bits=6, format=AWQ_PACKED),
        refusal("one-layer", "2.bit", auto_round, layer_config={"down_proj": {"bits": 2}}),
        refusal("packed-2", "2.bit", compressed, num_bits=2, group_size=32),
        refusal("packed-3", "3.bit", compressed, quick=True, num_bits=3, group_size=32),
        refusal("mxfp4", "MXFP4", compressed, quick=True, preset="MXFP4A16"),
        refusal("mxfp8", "MXFP8", compressed, preset="MXFP8A16"),
        refusal("auto-round-mxfp4", "MXFP4", auto_round, scheme="MXFP4"),
        refusal("auto-round-mxfp8", "MXFP8", auto_round, scheme="MXFP8"),
    ],
)
def test_the_plan_refuses_other_formats_by_name(tiny, tmp_path, export, settings, words):
    folder, _ = export(tiny(**SOURCE), tmp_path, **settings)
    with pytest.raises(ModelError) as refused:
        drive.plan_for(folder)
    message = str(refused.value).replace(str(folder), "MODEL")
    assert re.search(words, message)
    assert re.search("int4|xrun quantize", message)
