"""Tiny drafters for the trained hybrid, taught its passage too briefly to be always right."""

from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support import tiny
from tests.support.oracle import reference_model
from tests.support.training import cached_folder, train

BLOCK, MASK = 17, 2
DFLASH = {
    "dflash": {"dflash_config": {"target_layer_ids": [2, 0]}},
    "dflash2": {
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 24,
        "is_causal": False,
        "dflash_config": {
            "target_layer_ids": [1, 3],
            "conv_kernel_size": 2,
            "conv_group_size": 16,
            "selector_rank": 32,
            "selector_top_k": 5,
            "output_multiplier": 0.5,
            "input_embedding_scale": 2.0,
        },
    },
}


def cached_drafter(cache, trained, kind):
    """`kind` is a family, for a draft model, or one of DFLASH."""
    write = _write_dflash if kind in DFLASH else _write_model
    key = Path(__file__).read_text() + trained.folder.name + kind
    return cached_folder(cache, key, lambda folder: write(folder, trained, kind))


def dflash_for(target, kind="dflash", **changes):
    """The makers' own class, with random weights."""
    import dflash
    from transformers import Qwen3Config

    theirs = target.config.get_text_config()
    settings = {
        "hidden_size": theirs.hidden_size,
        "vocab_size": theirs.vocab_size,
        "num_target_layers": theirs.num_hidden_layers,
        "num_hidden_layers": 2,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "block_size": BLOCK,
        "mask_token_id": MASK,
    }
    config = Qwen3Config(**settings | DFLASH[kind] | changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        drafter = (dflash.DFlash2DraftModel if kind == "dflash2" else dflash.DFlashDraftModel)(
            config
        )
        for name, parameter in drafter.named_parameters():
            if "norm" in name or "base_kernel" in name:
                parameter.data.normal_(1, 0.2)
            elif "codebook" in name:
                parameter.data.normal_(0, 0.4)
    return drafter.eval()


@torch.no_grad()
def reference_block(folder, target_folder, tokens, block):
    """The logits and the drafts that the makers' code gives after these tokens."""
    import dflash

    is_second = "conv_kernel_size" in (folder / "config.json").read_text()
    kind = dflash.DFlash2DraftModel if is_second else dflash.DFlashDraftModel
    drafter, target = kind.from_pretrained(folder), reference_model(target_folder)
    ids = torch.tensor([[tokens[-1], *[MASK] * (block - 1)]])
    hidden = drafter(
        position_ids=torch.arange(len(tokens) - 1 + block)[None],
        noise_embedding=_embedded(drafter, target, ids),
        target_hidden=_features(drafter, target, tokens[:-1]),
    )[:, 1:]
    logits = drafter.compute_logits(hidden, target.lm_head)
    drafts = (
        drafter.propose(hidden, ids[:, 0], target.lm_head, 0)[0] if is_second else logits.argmax(2)
    )
    return logits[0], drafts[0].tolist()


def _embedded(drafter, target, ids):
    scale = drafter.config.dflash_config.get("input_embedding_scale", 1)
    return target.get_input_embeddings()(ids).detach() * scale


@torch.no_grad()
def _features(drafter, target, tokens):
    from dflash import extract_context_feature

    states = target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    # Of Qwen4's several residual streams, llama.cpp gives a drafter the mean.
    means = [x.unflatten(2, (-1, drafter.config.hidden_size)).mean(2) for x in states.hidden_states]
    return extract_context_feature(means, drafter.target_layer_ids)


@torch.enable_grad()
def _write_dflash(folder, trained, kind):
    target, ids = reference_model(trained.folder), torch.tensor(trained.passage[:100])
    drafter, generator = dflash_for(target, kind), torch.Generator().manual_seed(0)
    features, head = _features(drafter, target, ids.tolist()), target.lm_head.weight.detach()

    def loss():
        anchors = torch.randint(1, len(ids) - BLOCK, (12, 1), generator=generator)
        places, earlier = anchors + torch.arange(BLOCK), torch.arange(len(ids)).expand(12, -1)
        seen = F.pad(earlier < anchors, (0, BLOCK), value=True)
        hidden = drafter(
            position_ids=torch.cat([earlier, places], 1),
            attention_mask=seen[:, None, None],
            noise_embedding=_embedded(drafter, target, ids[places].where(places == anchors, MASK)),
            target_hidden=features.expand(12, -1, -1),
        )
        logits = drafter.compute_logits(hidden[:, 1:], lambda x: x @ head.T)
        return F.cross_entropy(logits.flatten(0, 1), ids[places[:, 1:]].flatten())

    train(drafter, 70, loss)
    drafter.save_pretrained(folder)
    return folder


@torch.enable_grad()
def _write_model(folder, trained, family):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.write_tiny(folder, family))
    ids = torch.tensor(trained.passage)
    wrong = torch.rand(len(ids) - 1, generator=torch.Generator().manual_seed(1)) < 0.08
    labels = torch.where(wrong, ids[1:].flip(0), ids[1:])
    train(
        model, 20, lambda: F.cross_entropy(model(ids[None, :-1], use_cache=False).logits[0], labels)
    )
    model.save_pretrained(folder)
    return folder
