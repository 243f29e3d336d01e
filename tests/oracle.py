"""What transformers computes in float32, for a folder or a hub id."""

from functools import lru_cache

import torch


@lru_cache(maxsize=8)
def reference_model(source):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


@torch.no_grad()
def reference_logits(folder, tokens):
    """The logits after each token: [len(tokens), vocab]."""
    return reference_model(str(folder))(torch.tensor([list(tokens)])).logits[0]


@torch.no_grad()
def reference_tokens(folder, prompt, count):
    """The next `count` greedy tokens, without stopping at an end-of-sequence token."""
    model = reference_model(str(folder))
    fresh, cache, tokens = list(prompt), None, []
    for _ in range(count):
        output = model(torch.tensor([fresh]), past_key_values=cache, use_cache=True)
        fresh, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
        tokens += fresh
    return tokens
