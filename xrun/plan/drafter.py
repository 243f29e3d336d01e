"""Settles what a drafter's checkpoint decides, and refuses one that does not match its target."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from xrun.checkpoint import Checkpoint
from xrun.errors import ModelError, UsageError
from xrun.kernels.layouts.operand import round_up
from xrun.models.decoder import Decoder
from xrun.models.drafters.dflash import DFlash, is_dflash
from xrun.models.families import build_drafter
from xrun.plan.checks import check_ranks, stored_method
from xrun.plan.speculation import Speculation
from xrun.quant.loader import Loader
from xrun.quant.policy import AT_LOAD, Policy
from xrun.quant.shard import Shard

_PADDING = 1024  # Models of one family pad their vocabularies differently.
_RENAMED = 0.02  # of the tokens, since fine-tunes give spare ones names
# Tokenizers number their tokens from the commonest on, and large ones add other scripts last.
_LARGE_VOCABULARY, _LIKELIER_PART = 150_000, 98_304


def with_drafter(
    speculation: Speculation,
    given: Collection[str],
    drafter: Checkpoint,
    target: tuple[Decoder, Loader],
    ranks: int,
) -> Speculation:
    """`given` are the keys that the user set."""
    model, theirs = target[0], target[1].tensors.checkpoint
    method = "dflash" if is_dflash(drafter.config) else "draft_model"
    if "method" in given and method != speculation.method:
        raise UsageError(
            f"{drafter.name} is {'a' if method == 'dflash' else 'no'} DFlash drafter.\n"
            f"Set the method in --speculative-config to {method}, or use --draft."
        )
    dtype = target[1].policy.dtype
    loader = Loader(drafter, Policy(dtype=dtype), torch.device("meta"), Shard(0, 1))
    network, count = build_drafter(loader), speculation.num_speculative_tokens
    check_ranks(loader, ranks)
    if isinstance(network, DFlash):
        problem = _dflash_mismatch(network, model)
        if count >= network.block_size and "num_speculative_tokens" in given:
            raise UsageError(
                f"{drafter.name} drafts up to {network.block_size - 1} tokens.\n"
                "Lower num_speculative_tokens in --speculative-config, or leave it out."
            )
        count = min(count, network.block_size - 1)
    else:
        problem = _vocabulary_mismatch(network, model, drafter.tokens(), theirs.tokens())
    if problem:
        raise ModelError(
            f"{drafter.name} cannot draft for {theirs.name}: {problem}.\n"
            "Choose a drafter that was made for this model, or use --draft ngram."
        )
    quantization = speculation.quantization
    if quantization in AT_LOAD and stored_method(loader):
        raise UsageError(
            f"{drafter.name} is already quantized. Leave quantization out of --speculative-config."
        )
    # float32 is for exact results, and those include the drafts.
    if stored_method(loader) or quantization == "auto":
        quantization = "none" if stored_method(loader) or dtype == "float32" else "int8"
    return replace(
        speculation, method=method, num_speculative_tokens=count, quantization=quantization
    )


def with_draft_vocabulary(
    speculation: Speculation, given: Collection[str], vocabulary: int, dtype: str, ranks: int
) -> Speculation:
    """Ranks split the head by token, so a part of it would leave rank 0 as much to read."""
    size = round_up(speculation.draft_vocab_size)
    if "draft_vocab_size" not in given and vocabulary >= _LARGE_VOCABULARY and dtype != "float32":
        size = _LIKELIER_PART
    gains = ranks == 1 and speculation.method != "ngram" and size < vocabulary
    return replace(speculation, draft_vocab_size=size * gains)


def _dflash_mismatch(network: DFlash, model: Decoder) -> str | None:
    if model.config.get("hc_count"):
        return "it reads one residual stream, and the model has several"
    layers = len(model.layers)
    pairs = {
        "a width": (network.width, model.config.hidden),
        "a vocabulary": (network.config.vocabulary, model.vocabulary),
        "a layer count": (network.config.size("num_target_layers", layers), layers),
    }
    for name, (wanted, found) in pairs.items():
        if wanted != found:
            return f"it was made for {name} of {wanted:,}, and not of {found:,}"
    if absent := [number for number in network.taps if not 0 <= number < layers]:
        return f"it reads layer {absent[0]}, and the model's are 0 to {layers - 1}"
    return None


def _vocabulary_mismatch(
    network: Decoder, model: Decoder, ours: Sequence[str], theirs: Sequence[str]
) -> str | None:
    gap = abs(network.vocabulary - model.vocabulary)
    if ours and theirs:  # Rows that stand for no token may be any number.
        gap = min(gap, abs(len(ours[: network.vocabulary]) - len(theirs[: model.vocabulary])))
    if gap > min(_PADDING, model.vocabulary // 16):
        return f"its vocabulary has {network.vocabulary:,} tokens, and not {model.vocabulary:,}"
    differing = sum(map(str.__ne__, ours, theirs))
    if differing > _RENAMED * min(len(ours), len(theirs)):
        return f"{differing:,} of its vocabulary's ids stand for other tokens"
    return None
