"""The large models at their real sizes, as sparse files that hold no weights."""

import json
import math
import os
import re

import numpy as np
import torch

BYTES = {"BF16": 2, "F16": 2, "I32": 4, "U8": 1, "I64": 8}
QWEN_27B = {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
}
QWEN_35B = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
}
CODER = {
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
GEMMA_26B = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 262144,
}
# Its config is not at hand. These are transformers' defaults, with the published counts and sizes.
QWEN4_35B = {
    "model_type": "qwen4_moe_text",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "ple_layer_ids": [2],
    "ngram_vocab_size_base": 10_000_000,
    "eos_token_id": 2,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

# Per cent of the weights in Unsloth's UD-Q2_K_XL of the 27B. The shares are published for IQ2, for
# IQ1, for the K types of 2 and 3 bits and for 4 bits and up. Within each, they are assumed.
UD_Q2_K_XL = {"IQ3_S": 8, "IQ3_XXS": 27, "IQ2_S": 13, "IQ2_XS": 12.5, "IQ2_XXS": 12.5}
UD_Q2_K_XL |= {"IQ1_M": 3, "IQ1_S": 3, "Q2_K": 4.7, "Q3_K": 3.3, "IQ4_XS": 5, "Q4_K": 4.3}
UD_Q2_K_XL |= {"Q5_K": 4.7}


def describe(settings):
    """A config, and each tensor's type and shape, from transformers on the meta device."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**settings)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).state_dict()
    return config.to_dict(), {name: ("BF16", list(each.shape)) for name, each in weights.items()}


def in_int4_with_head(dense):
    """The 27B's tensors as AutoRound exports them."""
    dense = dense | {x.replace("model.layers.3.", "mtp.layers.0."): y for x, y in dense.items()}
    for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"):
        dense[f"mtp.{name}.weight"] = "BF16", [5120]
    tensors = {"mtp.fc.weight": ("BF16", [5120, 10240])}
    for name, (dtype, shape) in dense.items():
        if re.search(r"_proj(_qkv|_z)?\.weight", name):
            layer, (outputs, inputs) = name.removesuffix(".weight"), shape
            tensors[f"{layer}.qweight"] = "I32", [inputs // 8, outputs]
            tensors[f"{layer}.qzeros"] = "I32", [inputs // 128, outputs // 8]
            tensors[f"{layer}.scales"] = "F16", [inputs // 128, outputs]
        else:
            tensors[name] = dtype, shape
    return tensors


def size_of(dtype, shape):
    return BYTES[dtype] * math.prod(shape)


def write_sparse(path, tensors, known=None):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + size_of(dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name, values in (known or {}).items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(values.numpy().tobytes())


def write_release(folder, settings):
    """With gpt-oss's experts in MXFP4, and Qwen4's table in shards. Gives the tensors."""
    config, tensors = describe(settings)
    known, release = {}, {}
    for name, (dtype, shape) in tensors.items():
        if config["model_type"] == "gpt_oss" and name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = shape
            release[f"{name}_blocks"] = "U8", [experts, rows, columns // 32, 16]
            release[f"{name}_scales"] = "U8", [experts, rows, columns // 32]
            config["quantization_config"] = {"quant_method": "mxfp4"}
        elif name.endswith("ngram_embedding.weight"):
            module = name.removesuffix(".weight")
            release |= {
                f"{module}.shard_{x}.weight": (dtype, [shape[0] // 128, shape[1]])
                for x in range(128)
            }
            owner, size = module.removesuffix("ngram_embedding"), config["ngram_vocab_size_base"]
            known[f"{owner}layer_multipliers"] = torch.tensor([3, 5, 7]) * 1_000_000_000_039
            known[f"{owner}ngram_heads_vocab_sizes"] = size - torch.arange(16)
            known[f"{owner}ngram_heads_offsets"] = size * torch.arange(16)
        elif not (name == "lm_head.weight" and config["tie_word_embeddings"]):
            release[name] = dtype, shape
    release |= {name: ("I64", list(values.shape)) for name, values in known.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_sparse(folder / "model.safetensors", release, known)
    return release


def write_sparse_gguf(folder, settings, shares):
    """A GGUF file in which each type holds its share of the weights, spread over all layers."""
    import gguf

    from tests.checkpoint.gguf.writer import Conversion, Type

    config, tensors = describe(settings)
    (folder / "source").mkdir(parents=True, exist_ok=True)
    (folder / "source" / "config.json").write_text(json.dumps(config))
    empty = {name: torch.empty(shape, device="meta") for name, (_, shape) in tensors.items()}
    conversion = Conversion(folder / "source", empty)
    path = folder / "model.gguf"
    writer = gguf.GGUFWriter(path, conversion.architecture)
    for key, value in conversion.metadata().items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    values = sorted(conversion.values(), key=lambda pair: -pair[1].numel())
    held, size = dict.fromkeys(shares, 0), 0
    for name, x in values:
        kind = {"token_embd.weight": "Q2_K", "output.weight": "Q5_K"}.get(name)
        if x.ndim == 1 or "conv1d" in name:
            kind = "F32"
        else:
            kind = kind or min(shares, key=lambda each: held[each] / shares[each])
            held[kind] += x.numel()
        weights, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
        nbytes = x.numel() // weights * block_bytes
        writer.add_tensor_info(name, x.shape, np.dtype("f"), nbytes, Type[kind])
        size += writer.ggml_pad(nbytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + size)
    return path
