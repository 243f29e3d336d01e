"""A tiny hybrid and its MTP head, trained on one passage so that drafts have a chance."""

import hashlib
import shutil
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support import tiny
from tests.support.oracle import declare_head, run_head

MODEL_STEPS, HEAD_STEPS = 16, 24

# From transformers' names for the head's parts to a checkpoint's.
HEAD_NAMES = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "mtp_block.": "mtp.layers.0.",
    "post_norm.": "mtp.norm.",
}


class Trained(NamedTuple):
    folder: Path
    passage: list[int]


def cached_folder(cache, key, write):
    """Trains once for each version of the code, and is safe beside other test processes."""
    key += "".join(Path(file).read_text() for file in (__file__, tiny.__file__))
    folder = cache / hashlib.sha256((key + version("transformers")).encode()).hexdigest()[:16]
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            written = write(Path(scratch) / "model")
            with suppress(OSError):  # Another process was first.
                written.rename(folder)
    return folder


def cached_trained(cache):
    folder = cached_folder(cache, "", write_trained)
    return Trained(folder, passage_of(folder))


def stored_as(source, folder, dtype):
    """A copy of a checkpoint in another float type."""
    shutil.copytree(source, folder)
    tensors = {
        name: each.to(dtype) for name, each in load_file(source / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return tiny.edit_config(folder, dtype=str(dtype).removeprefix("torch."))


def passage_of(folder):
    """The tokenizer's corpus, then some of it in capitals: long enough to cross three pages."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(tiny.CORPUS + tiny.CORPUS.upper()).ids[:240]


@torch.enable_grad()
def write_trained(folder):
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    tiny.write_tiny(folder, "qwen3_5_nested")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    model, passage = AutoModelForCausalLM.from_pretrained(folder), passage_of(folder)
    ids = torch.tensor(passage)

    def hidden():
        return model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]

    train(model, MODEL_STEPS, lambda: F.cross_entropy(model.lm_head(hidden()), ids[1:]))
    model.requires_grad_(False)
    declare_head(model)
    with torch.random.fork_rng(devices=[]):
        head = MtpModel(model, 1)
    tiny.randomise(head.layers, seed=1)
    states = hidden()[:-1]
    # The head is taught a wrong token at one place in five, so that some drafts always fail.
    wrong = torch.rand(len(states), generator=torch.Generator().manual_seed(0)) < 0.2
    labels = torch.where(wrong, ids[2:].flip(0), ids[2:])

    def head_loss():
        first = run_head(head, states, passage[1:-1])
        # Later drafts start from the head's own output.
        second = run_head(head, first[:-1].detach(), passage[2:-1])
        logits = model.lm_head(torch.cat([first, second]))
        return F.cross_entropy(logits, torch.cat([labels, labels[1:]]))

    train(head.layers, HEAD_STEPS, head_loss)
    for name, tensor in model.state_dict().items():
        tensors[name.replace("model.", "model.language_model.", 1)] = tensor
    return _save_with_head(folder, tensors, head)


def write_with_random_head(folder, family, **options):
    """Its drafts are hardly ever right, but their logits can be checked."""
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    tiny.write_tiny(folder, family, **options)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    model = AutoModelForCausalLM.from_pretrained(folder)
    declare_head(model)
    with torch.random.fork_rng(devices=[]):
        head = MtpModel(model, 1)
    tiny.randomise(head.layers, seed=1)
    return _save_with_head(folder, tensors, head)


def _save_with_head(folder, tensors, head):
    for name, tensor in head.layers[0].state_dict().items():
        part, _, rest = name.partition(".")
        tensors[HEAD_NAMES[f"{part}."] + rest] = tensor
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def train(module, steps, loss):
    optimizer = torch.optim.Adam(module.parameters(), lr=4e-3, betas=(0.8, 0.95))
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
