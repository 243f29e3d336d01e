"""Calibration samples, cut from the user's text."""

import random

from xrun.checkpoint import Checkpoint
from xrun.errors import UsageError
from xrun.prompt.tokenizer import Tokenizer
from xrun.quantize.recipe import SAMPLES, SEQUENCE_LENGTH, Recipe


def cut_samples(
    text: str, tokenizer: Tokenizer, checkpoint: Checkpoint, recipe: Recipe
) -> list[list[int]]:
    """Windows that do not overlap, drawn from the whole text rather than from its start."""
    config = checkpoint.config.get("text_config") or checkpoint.config
    context = config.get("max_position_embeddings") or SEQUENCE_LENGTH
    length = recipe.sequence_length or min(SEQUENCE_LENGTH, context)
    if length > context:
        raise UsageError(
            f"--sequence-length {length} is beyond the model's context. Use {context} or less."
        )
    tokens = tokenizer.encode(text)
    # A model that expects BOS behaves quite differently without it, so every window gets one.
    opening = [token for token in tokens[:1] if token == tokenizer.transformers.bos_token_id]
    width = length - len(opening)
    starts = range(len(opening), len(tokens) - width + 1, width)
    count = recipe.samples or max(1, min(SAMPLES, len(starts)))
    if count > len(starts):
        raise UsageError(
            f"{recipe.text} has {len(tokens):,} tokens, too few for {count} × {length:,}. "
            "Give a longer text, or lower --samples or --sequence-length."
        )
    chosen = random.Random(recipe.seed).sample(starts, count)
    return [opening + tokens[start : start + width] for start in chosen]
