"""Tiny checkpoints of each family, written by transformers.

They keep real head sizes and head ratios, and every parameter is randomised widely enough that a
wrong rotary table, a skipped norm or a dropped bias changes the logits.
"""

import copy
import json
from pathlib import Path

import torch

END_OF_TEXT, TURN_START, TURN_END = 0, 1, 2
# Odd, and larger than the tokenizer, as real vocabularies are padded beyond theirs.
VOCAB_SIZE = 515
# Only families with a tower have these in their tokenizer.
IMAGE_START, IMAGE, IMAGE_END = 512, 513, 514
IMAGE_TOKENS = {
    "image_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "image_end_token": "<|vision_end|>",
}
PATCH = 4

COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 384,
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 4096,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": TURN_END,
    "pad_token_id": None,
}

HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mtp_num_hidden_layers": 1,  # Real configs say so with or without a head on disk.
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}

HYBRID_MOE = HYBRID | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 8,
    "linear_num_value_heads": 4,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 128,
}

# Embeddings are small here, and an epsilon of their size shows whether it is scaled with them.
GRANITE = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 256,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.07,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1500000.0},
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 128}

WINDOW = 24  # It ends inside a tile, and inside a page.
GEMMA = {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
GEMMA4 = GEMMA | {
    "model_type": "gemma4_text",
    "global_head_dim": 128,
    "final_logit_softcapping": 3.0,
}
QWEN4 = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 6,
    "hc_lowrank": 40,
    "ple_layer_ids": [1],
    "ngram_vocab_size_base": 100,
    "heads_per_ngram": 2,
    "split_ngram_parts": 4,
    # With few heads many scores would be 0, and transformers settles ties in no set order.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
}

# To add a family, add its config here. `omit` names keys that its real config.json lacks, and
# `nest` is the outer config of one that keeps these keys under `text_config`.
FAMILIES = {
    "llama": {
        "model_type": "llama",
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "hidden_size": 192,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
    },
    "llama3": {
        "model_type": "llama",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "hidden_size": 256,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "eos_token_id": [END_OF_TEXT, TURN_START, TURN_END],
        # A short original context puts frequencies in all three bands within a short prompt.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
        "omit": ["head_dim"],
    },
    "yarn": {
        "model_type": "llama",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
        },
    },
    "mistral": {
        "model_type": "mistral",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "mixtral": EXPERTS
    | {
        "model_type": "mixtral",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 128,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "granite": GRANITE | {"model_type": "granite", "tie_word_embeddings": False},
    "granitemoe": GRANITE | EXPERTS | {"model_type": "granitemoe", "tie_word_embeddings": True},
    "smollm3": {
        "model_type": "smollm3",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_size": 256,
        "no_rope_layers": [1, 0],
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5000000.0},
    },
    "qwen2": {
        "model_type": "qwen2",
        "num_attention_heads": 7,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "qwen3": {
        "model_type": "qwen3",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "tie_word_embeddings": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000000.0},
    },
    "qwen3_5": HYBRID,
    "qwen3_5_moe": HYBRID_MOE | {"model_type": "qwen3_5_moe_text", "omit": ["intermediate_size"]},
    "qwen3_next": HYBRID_MOE
    | {
        "model_type": "qwen3_next",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
        },
    },
    "qwen4": HYBRID | QWEN4 | {"model_type": "qwen4_text", "ple_layer_ids": [], "hc_count": 2},
    "qwen4_moe": HYBRID_MOE
    | QWEN4
    | {"model_type": "qwen4_moe_text", "output_gate_type": "sigmoid"},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": 64,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1000000.0, "factor": 8.0},
        },
    },
    "gemma4": GEMMA4  # as the small ones
    | {
        "num_hidden_layers": 4,
        "layer_types": GEMMA["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_moe": GEMMA4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
    },
    "gpt_oss": GEMMA | EXPERTS | {"model_type": "gpt_oss", "max_position_embeddings": 131072},
    "qwen3_5_nested": HYBRID
    | {
        "nest": {
            "model_type": "qwen3_5",
            "tie_word_embeddings": False,
            "image_token_id": IMAGE,
            "vision_start_token_id": IMAGE_START,
            "vision_end_token_id": IMAGE_END,
            "vision_config": {
                "depth": 1,
                "hidden_size": 32,
                "intermediate_size": 64,
                "num_heads": 2,
                "num_position_embeddings": 16,
                "out_hidden_size": 128,
                "patch_size": PATCH,
            },
        }
    },
    "hunyuan_vl": {
        "model_type": "hunyuan_vl_text",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        # Far below the real base, under which the last two axes would hardly turn anything.
        "rope_parameters": {
            "rope_type": "xdrope",
            "rope_theta": 10.0,
            "alpha": 3.0,
            "factor": 1.0,
            "xdrope_section": [16, 16, 16, 16],
        },
        "nest": {
            "model_type": "hunyuan_vl",
            "tie_word_embeddings": True,
            "image_token_id": IMAGE,
            "im_start_id": IMAGE_START,
            "im_end_id": IMAGE_END,
            "vision_config": {
                "num_hidden_layers": 2,
                "hidden_size": 144,
                "intermediate_size": 100,
                "num_attention_heads": 2,
                "max_image_size": 8 * PATCH,
                "out_hidden_size": 128,
                "patch_size": PATCH,
            },
        },
    },
}

# By the outer config's model_type.
PREPROCESSORS = {
    "hunyuan_vl": {"image_processor_type": "HunYuanVLImageProcessor", "temporal_patch_size": 1},
    "qwen3_5": {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "temporal_patch_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    },
}

# They multiply by 1 + w.
NORMS_FROM_ZERO = {"Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm", "Gemma3RMSNorm"}
NORMS_FROM_ZERO |= {"Qwen4TextRMSNorm", "Qwen4MoeTextRMSNorm", "Qwen4ExpTextRMSNorm"}

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is defined and not enable_thinking %}"
    "{{ '<think>\\n\\n</think>\\n\\n' }}"
    "{% endif %}{% endif %}"
)

IMAGE_TEMPLATE = (
    "{% macro render(content) %}{% if content is string %}{{ content }}{% else %}"
    "{% for part in content %}{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}{% endmacro %}"
) + CHAT_TEMPLATE.replace("message['content']", "render(message['content'])")

CORPUS = """
system: You are a helpful assistant. user: Why is the sky blue? assistant: Hello there!
Sunlight holds every colour, and the air scatters short waves more strongly than long ones, so blue
light reaches the eye from all directions. In the evening the light crosses much more atmosphere,
and what remains is red and orange. The quick brown fox jumps over the lazy dog, then stops to
think about the question before giving an answer. One, two, three, four, five: 12345 67890.
def main(): return sum(number for number in range(100))  # café, naïve, 你好, 世界, 🙂
"""


def write_tiny(
    folder, family, *, dtype=torch.float32, seed=0, max_shard_size=None, **config_overrides
):
    """Write a whole checkpoint, tokenizer included, and return its folder."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    folder = Path(folder)
    settings = copy.deepcopy(COMMON | FAMILIES[family] | config_overrides)
    omitted = [key for key in settings.pop("omit", []) if key not in config_overrides]
    kind = AutoModelForCausalLM
    if outer := settings.pop("nest", None):
        kind, settings = AutoModelForImageTextToText, outer | {"text_config": settings}
    with torch.random.fork_rng(devices=[]):
        model = kind.from_config(AutoConfig.for_model(**settings))
    randomise(model, seed)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size or "1GB")
    write_tokenizer(folder, images=(reads := bool(outer and "image_token_id" in outer)))
    if reads:
        write_preprocessor(folder, outer["model_type"])
    edit_config(folder, remove=omitted)
    return folder


@torch.no_grad()
def randomise(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("gate_up_proj_bias"):  # Some reach past gpt-oss's clamps.
            parameter.copy_(4 * noise)
        elif name.endswith("bias"):
            parameter.copy_(0.5 * noise)
        elif name.endswith("A_log"):  # Some heads forget at once, and some hold a whole prompt.
            parameter.copy_(torch.linspace(-5, 1, len(noise)) + 0.3 * noise)
        elif type(model.get_submodule(name.rpartition(".")[0])).__name__ in NORMS_FROM_ZERO:
            parameter.copy_(0.3 * noise)
        elif parameter.ndim == 1:
            parameter.copy_(1 + 0.3 * noise)
        else:
            inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
            # A gain above 1 sharpens attention, and keeps a tied head from echoing its input.
            parameter.copy_(1.5 * noise / inputs**0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)


def write_preprocessor(folder, model_type):
    """Images are scaled to between 4 and 64 merged patches."""
    size = {"shortest_edge": (4 * PATCH) ** 2, "longest_edge": (16 * PATCH) ** 2}
    settings = PREPROCESSORS[model_type.removesuffix("_moe")]
    settings = settings | {"patch_size": PATCH, "merge_size": 2, "size": size}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))


def write_tokenizer(folder, images=False):
    """Train a byte-level BPE, which takes milliseconds and always gives the same merges."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 5,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    if images:
        spare = range(tokenizer.get_vocab_size(), IMAGE_START)
        tokenizer.add_special_tokens([*(f"<|spare_{x}|>" for x in spare), *IMAGE_TOKENS.values()])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=IMAGE_TEMPLATE if images else CHAT_TEMPLATE,
        **({"extra_special_tokens": IMAGE_TOKENS} if images else {}),
    ).save_pretrained(folder)


def edit_config(folder, *, remove=(), **changes):
    """Change config.json in place. Use it on a copy, never on the `tiny` fixture's folder."""
    path = Path(folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in remove}
    path.write_text(json.dumps(kept, indent=2))
    return Path(folder)


def to_flat_layout(folder):
    """Rewrite a nested config.json in place, with the text model's keys at the top."""
    text = json.loads((Path(folder) / "config.json").read_text())["text_config"]
    del text["model_type"]
    return edit_config(folder, remove=["text_config"], **text)


def to_old_layout(folder, *, type_key="rope_type"):
    """Rewrite config.json in place as transformers 4 wrote it. The oldest ones used key `type`."""
    config = json.loads((Path(folder) / "config.json").read_text())
    scaling = config["rope_parameters"]
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    return edit_config(
        folder,
        remove=["rope_parameters", "dtype", "layer_types"],
        rope_theta=theta,
        rope_scaling=None if kind == "default" else {type_key: kind, **scaling},
        torch_dtype=config["dtype"],
    )
