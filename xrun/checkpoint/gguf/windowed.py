"""The settings of the families whose layers differ in their windows: Gemma and gpt-oss."""

from collections.abc import Mapping
from typing import Any

from xrun.checkpoint.gguf.metadata import Metadata
from xrun.checkpoint.safetensors_file import TensorInfo

_PERIODS = {"gemma3": 6, "gemma4": 6, "gpt-oss": 2}  # The last of each has full attention.
_PATTERN = ".attention.sliding_window_pattern"


def windowed_settings(
    metadata: Metadata, config: Mapping[str, Any], stored: Mapping[str, TensorInfo]
) -> dict[str, Any]:
    architecture, layers = metadata.architecture, config["num_hidden_layers"]
    if architecture not in _PERIODS:
        return {}
    if not (window := metadata.size(".attention.sliding_window", 0)):
        slides = [False] * layers
    elif isinstance(metadata.values.get(architecture + _PATTERN), list):
        slides = metadata.each(_PATTERN, bool, layers)
    else:
        period = metadata.size(_PATTERN, _PERIODS[architecture])
        slides = [(number + 1) % period > 0 for number in range(layers)]
    kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    settings: dict[str, Any] = {"sliding_window": window or 1, "layer_types": kinds}
    if architecture == "gpt-oss":
        return settings
    local = {"rope_type": "default", "rope_theta": metadata.get(".rope.freq_base_swa", float, 1e4)}
    settings |= {
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": metadata.get(".final_logit_softcapping", float, 0) or None,
    }
    if architecture == "gemma4":
        return settings | _gemma4(metadata, config, stored, slides)
    # The file does not say, and llama.cpp knows the 27B, which alone differs, by its depth.
    of_27b = config["hidden_size"] // config["num_attention_heads"]
    return settings | {"query_pre_attn_scalar": of_27b if layers == 62 else config["head_dim"]}


def _gemma4(
    metadata: Metadata,
    config: Mapping[str, Any],
    stored: Mapping[str, TensorInfo],
    slides: list[bool],
) -> dict[str, Any]:
    layers, full = len(slides), [number for number, each in enumerate(slides) if not each]
    heads, widths = (
        metadata.by_layer(key, layers)
        for key in (".attention.head_count_kv", ".feed_forward_length")
    )
    shared = metadata.size(".attention.shared_kv_layers", 0, most=layers - 1)
    table = stored.get("per_layer_token_embd.weight")
    return {
        "head_dim": metadata.size(".attention.key_length_swa"),
        "per_layer_config": {
            str(x): {"head_dim": config["head_dim"], "num_key_value_heads": heads[x]} for x in full
        },
        "attention_k_eq_v": bool(full) and f"blk.{full[0]}.attn_v.weight" not in stored,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": metadata.size(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table and table.shape else 1,
    }
