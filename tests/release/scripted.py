"""A checkpoint that reasons, answers and calls a tool, by a table of which token follows which.

A batch's output holds digests of the config, the template and the weights. So all three are fixed
to the bit here, and none comes from a random generator or from transformers' version of the day.
"""

import shutil
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import write_tiny

FILES = Path(__file__).parent / "files"
SIZES = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "vocab_size": 544,
}
REASONING, ANSWER = "Hm", "It is blue."
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]
# The template ends a prompt with the first token of one of these.
SCRIPTS = [
    ["\n", "<think>", "H", "m", "</think>", "I", "t", " is", " blue", ".", "<|im_end|>", "\n"],
    ["!", "<tool_call>", CALL, "</tool_call>", "<|im_end|>"],
]


def write_scripted(folder):
    from transformers import AutoTokenizer

    write_tiny(folder, "qwen3_5_nested", **SIZES)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(SCRIPTS[1][1:4])
    tokenizer.save_pretrained(folder)
    shutil.copytree(FILES / "model", folder, dirs_exist_ok=True)

    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        pattern = (torch.arange(tensor.numel()).view(tensor.shape) % 7 - 3) / 64
        # No layer adds to the residual stream, so the head sees only the last token's embedding.
        silent = name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
        tensors[name] = torch.zeros_like(tensor) if silent else pattern
    table = tensors["model.language_model.embed_tokens.weight"].zero_()
    head = tensors["lm_head.weight"].zero_()
    pairs = [pair for script in SCRIPTS for pair in pairwise(script)]
    for channel, pair in enumerate(pairs):
        (token,), (following,) = map(tokenizer.encode, pair)
        table[token, channel], head[following, channel] = 1, 2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
