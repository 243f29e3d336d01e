"""The large models at their real sizes, as sparse files that hold no weights."""

import json
import math
import re

import torch

BYTES = {"BF16": 2, "F16": 2, "I32": 4}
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


def write_sparse(path, tensors):
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + size_of(dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
