"""One way to score both engines: the same token windows through the same arithmetic."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from xrun.errors import UsageError

WINDOW = 512

Logits = NDArray[np.float32]  # [tokens, vocabulary]


def cut_windows(tokens: Sequence[int], count: int) -> list[list[int]]:
    if len(tokens) < count * WINDOW:
        raise UsageError(
            f"{count} windows need {count * WINDOW:,} tokens, and the text has {len(tokens):,}. "
            "Give a longer --text, or fewer --windows."
        )
    return [list(tokens[start : start + WINDOW]) for start in range(0, count * WINDOW, WINDOW)]


def perplexity(logits_of: Callable[[list[int]], Logits], windows: list[list[int]]) -> float:
    """Each window starts from an empty context, and every token but its first is scored."""
    losses = []
    for window in windows:
        for logits, target in zip(logits_of(window)[:-1], window[1:], strict=True):
            shifted = logits.astype(np.float64) - logits.max()
            losses.append(math.log(np.exp(shifted).sum()) - shifted[target])
    return math.exp(math.fsum(losses) / len(losses))
