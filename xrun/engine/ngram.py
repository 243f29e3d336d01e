"""Drafts for a model with no head: what followed the last few tokens when they occurred before."""

from collections.abc import Sequence


class NgramDrafter:
    """For one sequence, which only grows."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = range(longest, shortest - 1, -1)
        self._after: dict[tuple[int, ...], int] = {}  # where the latest occurrence ends
        self._indexed = 0

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for size in self._sizes:
                if size <= end:
                    self._after[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in self._sizes:
            if first := self._after.get(tuple(tokens[-size:])):
                period = len(tokens) - first  # A match near the end repeats itself.
                return [tokens[first + index % period] for index in range(count)]
        return []
