"""What transformers computes in float32, for a folder or a hub id."""

from functools import lru_cache

import torch


@lru_cache(maxsize=8)
def reference_model(source):
    from transformers import AutoModelForCausalLM, GenerationConfig

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    model.generation_config = GenerationConfig()  # No stop ids, penalties or sampling.
    return model


@torch.no_grad()
def reference_logits(folder, tokens):
    """The logits after each token: [len(tokens), vocab]."""
    return reference_model(str(folder))(torch.tensor([list(tokens)])).logits[0]


@torch.no_grad()
def reference_tokens(folder, prompt, count):
    """The next `count` greedy tokens, without stopping at an end-of-sequence token."""
    prompt = torch.tensor([list(prompt)])
    tokens = reference_model(str(folder)).generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False
    )
    return tokens[0, prompt.shape[1] :].tolist()
