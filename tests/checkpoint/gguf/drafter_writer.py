"""Drafters as the GGUF files that llama.cpp's converter makes of them."""

import re

import gguf

from tests.checkpoint.gguf.writer import Conversion, finish, vocabulary, write_gguf

DFLASH_NAMES = {
    "hidden_norm": "enc.output_norm",
    "fc": "fc",
    "attention_conv.base_kernel": "attn_conv_base",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "attention_conv.kernel_projection": "attn_conv_proj",
    "mlp_conv.kernel_projection": "ffn_conv_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.predecessor_codebook": "selector_predecessor",
    "candidate_selector.successor_codebook": "selector_successor",
}


def write_mtp_apart(folder, path, head_path, types=("F32",)):
    """The model without its MTP head, and the head alone, as --no-mtp and --mtp write them."""
    conversion = Conversion(folder)
    last, per_layer = conversion.blocks - 1, ("recurrent_layers", "compress_ratios")
    changes = {x: y[:last] for x, y in conversion.metadata().items() if x.endswith(per_layer)}
    changes[f"{conversion.architecture}.block_count"] = last
    changes[f"{conversion.architecture}.nextn_predict_layers"] = None
    write_gguf(folder, path, types, changes, lambda x: None if f"blk.{last}." in x else x)
    kept = (f"blk.{last}.", "token_embd.", "output.", "output_norm.")
    write_gguf(folder, head_path, types, rename=lambda x: x if x.startswith(kept) else None)
    return path


def write_dflash_gguf(folder, target, path):
    conversion, writer = Conversion(folder), gguf.GGUFWriter(path, "dflash")
    config, own = conversion.config, conversion.config.dflash_config
    found = {x.removeprefix("qwen3."): y for x, y in conversion.metadata().items()}
    found |= {x: y for x, y in own.items() if x.startswith(("conv_", "selector_"))}
    found |= {
        "block_size": config.block_size,
        "target_layers": [x + 1 for x in own["target_layer_ids"]],
        "logit_scale": own.get("output_multiplier"),
        "embedding_scale": own.get("input_embedding_scale"),
        "attention.causal": getattr(config, "is_causal", None),
    }
    if config.use_sliding_window:
        found |= conversion._windows()
    metadata = {f"dflash.{x}": y for x, y in found.items() if y is not None}
    metadata |= vocabulary(target, config.vocab_size)
    metadata["tokenizer.ggml.mask_token_id"] = config.mask_token_id
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for source, x in conversion.tensors.items():
        layer, module = re.fullmatch(r"(?:layers\.(\d+)\.)?(.*?)(?:\.weight)?", source).groups()
        if module in DFLASH_NAMES:
            name = (f"blk.{layer}." if layer else "") + DFLASH_NAMES[module]
        else:
            name = known.get_name(f"model.{source}".removesuffix(".weight"))
        writer.add_tensor(name if name.endswith("_base") else f"{name}.weight", x.numpy())
    return finish(writer, path)
