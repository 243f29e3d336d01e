"""One way to score both engines: the same token windows through the same arithmetic."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from xrun.errors import UsageError
from xrun.evaluate.scores import Scores, log_softmax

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
    scores = Scores()
    for window in windows:
        for logits, target in zip(logits_of(window)[:-1], window[1:], strict=True):
            scores.add(log_softmax(logits), target)
    return scores.perplexity
