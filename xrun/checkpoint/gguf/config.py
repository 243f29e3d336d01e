"""The config.json and generation_config.json that a GGUF file's metadata stands for."""

import reprlib
from collections.abc import Mapping
from typing import Any

from xrun.checkpoint.gguf.metadata import Metadata
from xrun.checkpoint.gguf.windowed import windowed_settings
from xrun.checkpoint.safetensors_file import TensorInfo
from xrun.errors import ModelError

MODEL_TYPES = {
    "llama": "llama",  # and Mistral and Mixtral
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "hunyuan_vl": "hunyuan_vl_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
}
HYBRIDS = ("qwen3next", "qwen35", "qwen35moe")
_MOST_LAYERS, _MOST_EXPERTS, _MOST_HEADS = 1024, 4096, 4096
_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}
# The converter keeps one of a model's several end tokens, so the others are known by spelling.
END_MARKS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"}
END_MARKS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}
# Where two ids have one spelling, this and its number follow one of them in the tokenizer.
# No JSON holds a raw NUL, so a schema allows only the other.
ALIAS_MARK = "\0\ufdd1"


def read_config(metadata: Metadata, stored: Mapping[str, TensorInfo]) -> dict[str, Any]:
    architecture = metadata.architecture
    _refuse_unsupported(metadata)
    if (table := stored.get("token_embd.weight")) is None or len(table.shape) != 2:
        raise metadata.invalid("it comes with no matrix token_embd.weight")
    blocks = metadata.size(".block_count", most=_MOST_LAYERS)
    layers = blocks - metadata.size(".nextn_predict_layers", 0, most=blocks - 1)
    hidden = metadata.size(".embedding_length")
    heads = metadata.size(".attention.head_count", most=_MOST_HEADS)
    head_size = metadata.size(".attention.key_length", max(hidden // heads, 1))
    config = {
        "model_type": MODEL_TYPES[architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "vocab_size": table.shape[0],
        "max_position_embeddings": metadata.size(".context_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.by_layer(".attention.head_count_kv", layers, heads)[0],
        "head_dim": head_size,
        "rms_norm_eps": metadata.get(".attention.layer_norm_rms_epsilon", float),
        "rope_parameters": _rotary(metadata, head_size),
        "tie_word_embeddings": "output.weight" not in stored,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in stored),
        "mlp_bias": "blk.0.ffn_down.bias" in stored,
        # Else transformers' defaults would stand in for them.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }
    dense = [x for x in range(layers) if f"blk.{x}.ffn_gate_inp.weight" not in stored]
    if dense or not architecture.startswith("qwen"):
        config["intermediate_size"] = metadata.by_layer(".feed_forward_length", layers)[0]
    if dense != list(range(layers)) or architecture.endswith(("moe", "next")):
        config |= _experts(metadata, dense)
    if architecture == "llama":
        config["sliding_window"] = window = metadata.size(".attention.sliding_window", 0) or None
        if "num_local_experts" in config:
            config["model_type"] = "mixtral"
        elif window or hidden % heads:  # Llama has no window, and its config refuses such heads.
            config["model_type"] = "mistral"
    elif architecture == "smollm3":
        usual = [(number + 1) % 4 > 0 for number in range(layers)]
        turns = metadata.each(".attention.rope_pattern", bool, blocks, usual)
        config["no_rope_layers"] = list(map(int, turns[:layers]))
    elif architecture.startswith("granite"):
        config |= _multipliers(metadata, head_size)
    elif architecture in HYBRIDS:
        config |= _deltanet(metadata, layers, blocks)
    return config | windowed_settings(metadata, config, stored)


def read_generation_config(metadata: Metadata) -> dict[str, Any]:
    config = {
        name: value
        for key, (name, kind) in _SAMPLING.items()
        if (value := metadata.get(f"general.sampling.{key}", kind, None)) is not None
    }
    tokens = metadata.each("tokenizer.ggml.tokens", str, default=[])
    ends = {number for number, token in enumerate(tokens) if token in END_MARKS}
    ends |= {token_id(metadata, role) for role in ("eos", "eot", "eom")} - {None}  # type: ignore[arg-type]
    suppressed = metadata.each("tokenizer.ggml.suppress_tokens", int, default=[])
    # Batch output stores a digest of this config, so a file that lists none gets no key.
    if suppressed := [token for token in suppressed if 0 <= token < len(tokens)]:
        config["suppress_tokens"] = suppressed
    return config | {"eos_token_id": sorted(ends)}


def token_id(metadata: Metadata, role: str) -> int | None:
    """Converters have written -1 and ids past the vocabulary for tokens that a model lacks."""
    number: int = metadata.get(f"tokenizer.ggml.{role}_token_id", int, -1)
    return number if 0 <= number < len(metadata.get("tokenizer.ggml.tokens", list, [])) else None


def _refuse_unsupported(metadata: Metadata) -> None:
    if metadata.architecture not in MODEL_TYPES:
        raise ModelError(
            f"{metadata.name} has the architecture {reprlib.repr(metadata.architecture)}, which "
            f"xrun cannot run.\nChoose a GGUF model of one of these: {', '.join(MODEL_TYPES)}."
        )
    if any(".hadamard." in key for key in metadata.values):
        raise metadata.unsupported("rotated (Hadamard) weights")
    if not metadata.get(".attention.causal", bool, True):
        raise metadata.unsupported("attention that is not causal")
    if metadata.get(".expert_gating_func", int, 1) not in (0, 1):
        raise metadata.unsupported("a router without softmax")
    if metadata.architecture.startswith("granite") and not metadata.get(
        ".rope.scaling.finetuned", bool, True
    ):
        raise metadata.unsupported("Granite's attention without rotary positions")


def _rotary(metadata: Metadata, head_size: int) -> dict[str, Any]:
    """Llama 3's scaling is not here: it is a tensor of divisors."""
    base = metadata.get(".rope.freq_base", float, 10000.0)
    if alpha := metadata.get(".rope.scaling.alpha", float, 0):
        if not (alpha > 0 and head_size > 2):
            raise metadata.wrong(".rope.scaling.alpha", "positive, for heads of over 2 channels")
        base *= alpha ** (head_size / (head_size - 2))
    rotary = {"rope_type": "default", "rope_theta": base}
    channels = metadata.size(".rope.dimension_count", head_size, most=head_size)
    if channels < head_size or metadata.architecture in HYBRIDS:
        rotary["partial_rotary_factor"] = channels / head_size
    kind = metadata.get(".rope.scaling.type", str, "linear")
    factor = metadata.get(
        ".rope.scaling.factor", float, metadata.get(".rope.scale_linear", float, 0)
    )
    if kind not in ("none", "linear", "yarn"):
        raise metadata.unsupported(f"{reprlib.repr(kind)} rotary scaling")
    for key, plain in {"attn_factor": 1, "yarn_ext_factor": 1, "yarn_log_multiplier": 0}.items():
        if metadata.get(f".rope.scaling.{key}", float, plain) != plain:
            raise metadata.unsupported(f"the rotary setting {key}")
    if kind == "none" or factor == 0:
        return rotary
    rotary |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = metadata.size(
            ".rope.scaling.original_context_length", metadata.size(".context_length")
        )
        rotary["original_max_position_embeddings"] = original
        usual = metadata.architecture != "gpt-oss"  # Its first files do not say.
        rotary["truncate"] = metadata.get(".rope.scaling.yarn_truncate", bool, usual)
        for key in ("attn_factor", "beta_fast", "beta_slow"):
            if value := metadata.get(f".rope.scaling.yarn_{key}", float, None):
                rotary[key.replace("attn", "attention")] = value
    return rotary


def _experts(metadata: Metadata, dense: list[int]) -> dict[str, Any]:
    count = metadata.size(".expert_count", most=_MOST_EXPERTS)
    config = {"num_experts_per_tok": metadata.size(".expert_used_count", most=count)}
    if metadata.architecture == "gemma4":
        width = metadata.size(".expert_feed_forward_length")
        sizes = {"num_experts": count, "moe_intermediate_size": width}
        return sizes | {"enable_moe_block": True, "top_k_experts": config["num_experts_per_tok"]}
    if not metadata.architecture.startswith("qwen"):
        return config | {"num_local_experts": count}
    if metadata.architecture in HYBRIDS:
        width = metadata.size(".expert_shared_feed_forward_length")
        config["shared_expert_intermediate_size"] = width
    return config | {
        "num_experts": count,
        "moe_intermediate_size": metadata.size(".expert_feed_forward_length"),
        "mlp_only_layers": dense,
        "norm_topk_prob": True,  # The file does not say, and llama.cpp always does so.
    }


def _multipliers(metadata: Metadata, head_size: int) -> dict[str, float]:
    return {
        "embedding_multiplier": metadata.get(".embedding_scale", float, 0) or 1.0,
        "residual_multiplier": metadata.get(".residual_scale", float, 0) or 1.0,
        "attention_multiplier": metadata.get(".attention.scale", float, 0) or head_size**-0.5,
        "logits_scaling": metadata.get(".logit_scale", float),
    }


def _deltanet(metadata: Metadata, layers: int, blocks: int) -> dict[str, Any]:
    interval = metadata.size(".full_attention_interval", 4)
    usual = [(number + 1) % interval > 0 for number in range(layers)]
    recurrent = metadata.each(".attention.recurrent_layers", bool, blocks, usual)[:layers]
    heads = metadata.size(".ssm.time_step_rank", most=_MOST_HEADS)
    if heads % (keys := metadata.size(".ssm.group_count")):
        raise metadata.invalid(f"{heads} value heads cannot share {keys} key heads")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": metadata.size(".ssm.conv_kernel"),
        "linear_num_key_heads": keys,
        "linear_num_value_heads": heads,
        "linear_key_head_dim": metadata.size(".ssm.state_size"),
        "linear_value_head_dim": metadata.size(".ssm.inner_size") // heads,
    }
