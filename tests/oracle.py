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


@lru_cache(maxsize=4)
def reference_head(source):
    from transformers.modeling_layers import MtpModel

    model = reference_model(source)
    declare_head(model)
    return MtpModel.from_pretrained(model).eval()


def declare_head(model):
    config = model.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]


def run_head(head, hidden, following):
    """The head's output for each of the model's outputs [n, width] and the token after it."""
    positions = torch.arange(1, len(following) + 1).expand(1, 1, -1)
    return head.forward_layer(0, hidden[None], positions, None, torch.tensor([following]))[0]


@torch.no_grad()
def reference_draft_logits(folder, tokens, count):
    """The logits of `count` greedy drafts after `tokens`: [count, vocab]. Nothing is cached."""
    model, head = reference_model(str(folder)), reference_head(str(folder))
    hidden = model.model(torch.tensor([list(tokens[:-1])])).last_hidden_state[0]
    following, rows = list(tokens[1:]), []
    for _ in range(count):
        last = run_head(head, hidden, following)[-1:]
        rows.append(model.lm_head(last))
        hidden, following = torch.cat([hidden, last]), [*following, int(rows[-1].argmax())]
    return torch.cat(rows)
