"""Quantized copies of a checkpoint, written by the real libraries.

Each function takes a source folder and a new folder, and gives an `Export`. Its `reference` is an
ordinary float32 checkpoint of what the library itself dequantizes, for oracle.py. Nothing
here packs or unpacks a bit, or imports xrun.

The libraries run in one child process, since auto-round patches transformers, which is the oracle.
Exports are cached on disk, so that process starts only for a new one.
"""

import functools
import gc
import json
import multiprocessing
import os
import re
import shutil
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.cache import cached_copy, digest
from tests.support.tiny import edit_config

# What quantizers leave alone: embeddings, the head, routers and vision.
UNQUANTIZED = r"embed|lm_head|\.gate$|shared_expert_gate|router|visual|^vit\."


class Export(NamedTuple):
    folder: Path
    reference: Path | None


def auto_round(source, folder, *, format="auto_round", dequantize=True, **settings):
    """`settings` are AutoRound's: scheme, bits, group_size, sym, layer_config, quant_lm_head...

    auto-round works on the loaded model, as calibration does. With `disable_model_free=False` it
    rewrites the files instead. Schemes that xrun refuses need `dequantize=False`.
    """
    return _cached(_auto_round, source, folder, format, dequantize, settings)


def gptq_with_activation_order(source, folder, *, shared=True, **settings):
    """An `auto_gptq` export with its `g_idx` shuffled. Layers of one width share it, or not."""
    return _cached(_activation_order, source, folder, shared, settings)


def compressed(
    source, folder, *, format=None, preset=None, ignore=UNQUANTIZED, shuffle=False, **weights
):
    """`weights` are QuantizationArgs, over those of a `preset` scheme such as W8A8 if one is named.

    `shuffle` adds the `weight_g_idx` of actorder="group", which the library no longer writes.
    """
    return _cached(_compressed, source, folder, format, preset, ignore, shuffle, weights)


def fp8_blocks(source, folder, *, block=(128, 128), scale_dtype=torch.float32, ignore=UNQUANTIZED):
    """transformers' own FP8, with `weight_scale_inv`. Layers that blocks do not tile stay."""
    return _cached(_fp8_blocks, source, folder, block, scale_dtype, ignore)


def fused(source, folder):
    """Each layer's experts in two tensors, as transformers holds them. Gives only the folder."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    return _write(source, folder, {name: x.clone() for name, x in model.state_dict().items()})


def reference_for(folder, reference):
    """The reference for a folder that auto-round wrote elsewhere."""
    return _in_child(_dequantize_auto_round, folder, reference)


def read_tensors(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def read_quantization(folder):
    return json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


def widened(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


@functools.cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_prepare_child)


def _prepare_child():
    os.environ.update(AR_ALLOW_W8_ASYM="1", AR_LOG_LEVEL="ERROR")
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    torch.set_num_threads(1)


def _in_child(function, source, folder, *arguments):
    paths = Path(source).resolve(), Path(folder).resolve()
    return _child().submit(function, *paths, *arguments).result()


def _cached(function, source, folder, *arguments):
    """Each exporter writes `model` in its folder, and `float` unless there is no reference."""
    versions = [version(each) for each in ("auto-round", "compressed-tensors")]
    key = function.__name__, arguments, digest(source, __file__), versions
    folder = Path(folder).resolve()
    cached_copy(folder, lambda entry: _in_child(function, source, entry, *arguments), *key)
    reference = folder / "float"
    return Export(folder / "model", reference if reference.exists() else None)


def _write(template, folder, tensors):
    """A checkpoint with the template's small files."""
    shutil.copytree(template, folder, ignore=shutil.ignore_patterns("*.safetensors*", "quantiz*"))
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _write_reference(template, folder, tensors):
    # auto-round stores all experts singly, and transformers reads only Qwen's and Mixtral's so.
    family = json.loads((Path(template) / "config.json").read_text())["model_type"]
    if family.startswith(("granite", "gemma", "gpt_oss")):
        for moe in _layers(tensors, ".experts.0.gate_proj.weight"):
            _stack_experts(tensors, f"{moe}.experts", alternating=family == "gpt_oss")
    _write(template, folder, {name: widened(tensor) for name, tensor in tensors.items()})
    return edit_config(folder, remove=["quantization_config", "torch_dtype"], dtype="float32")


def _stack_experts(tensors, experts, alternating):
    count = sum(x.startswith(f"{experts}.") for x in _layers(tensors, ".up_proj.weight"))
    for kind, ending in [("weight", ""), ("bias", "_bias")][: 1 + alternating]:
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{n}.{x}_proj.{kind}") for n in range(count)])
            for x in ("gate", "up", "down")
        )
        both = torch.stack([gate, up], 1 + alternating).flatten(1, 2)
        for name, stack in (("gate_up", both), ("down", down)):
            tensors[f"{experts}.{name}_proj{ending}"] = (
                stack.movedim(1, -1) if alternating else stack
            )


def _layers(tensors, suffix):
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _linear_layers(tensors, ignore):
    return [
        layer
        for layer in _layers(tensors, ".weight")
        if tensors[f"{layer}.weight"].ndim == 2 and not re.search(ignore, layer)
    ]


def _shuffled_groups(width, group_size, seed):
    order = torch.randperm(width, generator=torch.Generator().manual_seed(seed))
    return (order // group_size).int()


def _auto_round(source, folder, format, dequantize, settings):
    from auto_round import AutoRound

    gc.freeze()  # auto-round collects after every layer, which would walk all of transformers.
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)  # auto-round keeps scratch files in the working folder.
    defaults = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    fixed = {"device_map": "cpu", "enable_torch_compile": False, "dataset": []}
    rounder = AutoRound(str(source), **defaults | fixed | settings)
    _, written = rounder.quantize_and_save(str(folder / "scratch"), format=format)
    model = Path(written if isinstance(written, str) else written[0]).rename(folder / "model")
    reference = _dequantize_auto_round(model, folder / "float", source) if dequantize else None
    return Export(model, reference)


def _activation_order(source, folder, shared, settings):
    plain, _ = _auto_round(source, folder / "plain", "auto_gptq", False, settings)
    tensors, config = read_tensors(plain), read_quantization(plain)
    for number, layer in enumerate(_layers(tensors, ".g_idx")):
        width = len(tensors[f"{layer}.g_idx"])
        seed = 0 if shared else number
        tensors[f"{layer}.g_idx"] = _shuffled_groups(width, config["group_size"], seed)
    model = _write(plain, folder / "model", tensors)
    edit_config(model, quantization_config=config | {"desc_act": True})
    return Export(model, _dequantize_auto_round(model, folder / "float"))


def _dequantize_auto_round(folder, reference, source=None):
    from auto_round.export.export_to_autoround.export import (
        dynamic_import_quant_linear_for_packing,
    )
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    tensors, config = read_tensors(folder), read_quantization(folder)
    originals = read_tensors(source) if source else {}
    packing = config.get("packing_format") or config["quant_method"]
    for layer in _layers(tensors, ".qweight"):
        codes, zeros = tensors.pop(f"{layer}.qweight"), tensors.pop(f"{layer}.qzeros")
        scales = tensors.pop(f"{layer}.scales").float()
        bits, group = _layer_settings(config, layer)
        if "awq" in packing:
            weight = dequantize_gemm(codes, zeros, scales, bits, group if group > 0 else len(codes))
        else:
            kind = dynamic_import_quant_linear_for_packing(packing, bits, group, config["sym"])
            groups = tensors.pop(f"{layer}.g_idx", None)
            weight = _apply_to_identity(kind, bits, group, codes, zeros, scales, groups)
        # The route that never loads the model pads each row to whole groups.
        width = originals.get(f"{layer}.weight", weight.T).shape[1]
        tensors[f"{layer}.weight"] = weight.T[:, :width]
    # auto-round multiplies FP8 blocks out only in bf16, so the other library does these.
    for layer in _layers(tensors, ".weight_scale_inv"):
        blocks = QuantizationArgs(
            type="float", strategy="block", block_structure=config["weight_block_size"]
        )
        scales = tensors.pop(f"{layer}.weight_scale_inv").float()
        tensors[f"{layer}.weight"] = dequantize(tensors[f"{layer}.weight"], scales, args=blocks)
    return _write_reference(folder, reference, tensors)


def _layer_settings(config, layer):
    """From the config, whereas xrun goes by shapes."""
    settings = dict(config)
    for pattern, changes in (config.get("extra_config") or config.get("dynamic") or {}).items():
        if re.search(pattern.removeprefix("+:"), layer):
            settings |= changes
    return settings["bits"], settings["group_size"]


def _apply_to_identity(kind, bits, group, codes, zeros, scales, groups):
    """[K, N] from the library's layer. With a g_idx it is right only for N <= K, hence strips."""
    width, outputs, strips = len(codes) * 32 // bits, scales.shape[1], []
    codes, zeros, scales = (F.pad(each, (0, 32)) for each in (codes, zeros, scales))
    for start in range(0, outputs, 32):
        layer = kind(bits, group, width, 32, bias=False, g_idx=True)
        layer.qweight, layer.scales = codes[:, start : start + 32], scales[:, start : start + 32]
        layer.qzeros = zeros[:, start // 32 * bits :][:, :bits]
        if groups is not None:
            layer.g_idx = groups
        strips.append(layer(torch.eye(width)))
    return torch.cat(strips, dim=1)[:, :outputs]


def _compressed(source, folder, format, preset, ignore, shuffle, weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library

    tensors = read_tensors(source)
    layers = _linear_layers(tensors, ignore)
    model = _skeleton({layer: tensors.pop(f"{layer}.weight") for layer in layers})
    scheme = library.preset_name_to_scheme(preset, ["Linear"]) if preset else None
    arguments = library.QuantizationArgs(
        **(scheme.weights.model_dump() if scheme else {}) | weights
    )
    scheme = library.QuantizationScheme(
        targets=["Linear"], weights=arguments, input_activations=scheme and scheme.input_activations
    )
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups={"group_0": scheme})
    )
    for layer in layers:
        _observe(model.get_submodule(layer), arguments)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    packed = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    dense = {}
    for layer in layers:
        module = model.get_submodule(layer)
        module.weight_scale.data = module.weight_scale.data.float()
        if shuffle:
            groups = _shuffled_groups(int(module.weight_shape[1]), arguments.group_size, 0)
            packed[f"{layer}.weight_g_idx"] = groups
            _sort_columns(module, groups, arguments.num_bits)
    exported = _write(source, folder / "model", tensors | packed)
    compressor.update_config(exported)
    compressor.decompress_model(model)
    for layer in layers:
        weight = model.get_submodule(layer).weight.data
        if f"{layer}.weight_global_scale" in packed:  # The library rounds these to bfloat16.
            weight = _nvfp4_in_float32(packed, layer, weight.shape, arguments)
        if shuffle:
            weight = weight[:, packed[f"{layer}.weight_g_idx"].argsort(stable=True).argsort()]
        dense[f"{layer}.weight"] = weight
    if shuffle:
        config = read_quantization(exported)
        config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
        edit_config(exported, quantization_config=config)
    return Export(exported, _write_reference(source, folder / "float", tensors | dense))


def _nvfp4_in_float32(packed, layer, shape, arguments):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    codes = unpack_fp4_from_uint8(packed[f"{layer}.weight_packed"], *shape, torch.float32)
    scale, whole = (packed[f"{layer}.weight_{x}"].float() for x in ("scale", "global_scale"))
    return dequantize(codes, scale, args=arguments, global_scale=whole, dtype=torch.float32)


def _skeleton(weights):
    """Linear layers under their names on disk. In transformers' own model, experts are not such."""
    root = torch.nn.Module()
    for name, weight in weights.items():
        *path, last = name.split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        parent.add_module(last, linear)
    return root


def _observe(module, arguments):
    """The library leaves finding each group's range to its caller."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, shape = module.weight.data, module.weight_scale.shape
    rows, columns = arguments.block_structure or (1, arguments.group_size or -1)
    if arguments.strategy == "tensor":
        rows = len(weight)
    tile = (rows, columns if columns > 0 else weight.shape[1])
    high, low = (
        sign * F.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0] for sign in (1, -1)
    )
    overall = None
    if hasattr(module, "weight_global_scale"):
        overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, arguments, global_scale=overall)
    module.weight_scale.data.copy_(scale.reshape(shape))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zero.reshape(shape))
    if hasattr(module, "input_scale"):
        module.input_scale.data.fill_(0.02)


def _sort_columns(module, groups, bits):
    """Bring each group's columns together, as the library did before it dequantized."""
    from compressed_tensors.compressors.pack_quantized import helpers

    codes = helpers.unpack_from_int32(module.weight_packed.data, bits, module.weight_shape.data)
    module.weight_packed.data = helpers.pack_to_int32(codes[:, groups.argsort(stable=True)], bits)


def _fp8_blocks(source, folder, block, scale_dtype, ignore):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=config)
    tensors = read_tensors(source)
    dense = dict(tensors)
    stacks = [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]
    for weight in [*(f"{layer}.weight" for layer in _linear_layers(tensors, ignore)), *stacks]:
        scale = f"{weight}_scale_inv"
        tensors |= Fp8Quantize(quantizer).convert({weight: tensors[weight]})
        if scale in tensors:
            tensors[scale] = tensors[scale].to(scale_dtype)
            dense[weight] = Fp8Dequantize(quantizer)._dequantize_one(
                tensors[weight], tensors[scale], torch.float32
            )
    model = _write(source, folder / "model", tensors)
    edit_config(model, quantization_config=config.to_dict())
    return Export(model, _write_reference(source, folder / "float", dense))
