"""A request on its way through the engine."""

from collections.abc import Iterable

from xrun.engine.request import Finish, Request
from xrun.kernels.ops.sample import NOT_FINITE


class Sequence:
    def __init__(self, id: int, request: Request, context: int) -> None:
        self.id, self.request = id, request
        self.tokens = list(request.prompt)
        self.length = 0  # how many of the tokens the cache holds
        self.slot = -1
        self.pages: list[int] = []
        wanted = len(self.tokens) + (request.max_tokens or context)
        self.limit = min(wanted, context)
        self._at_limit: Finish = "length" if wanted <= context else "context"

    @property
    def unread_prompt(self) -> int:
        return max(len(self.request.prompt) - self.length, 0)

    def extend(self, samples: Iterable[int]) -> tuple[tuple[int, ...], Finish | None]:
        """Take sampled tokens up to the first that ends the answer, and say which were taken."""
        before = len(self.tokens)
        finish: Finish | None = None
        for token in samples:
            if token == NOT_FINITE:
                finish = "error"
                break
            self.tokens.append(token)
            if token in self.request.stop_ids or len(self.tokens) == self.limit:
                finish = "stop" if token in self.request.stop_ids else self._at_limit
                break
        self.length = len(self.tokens) - 1
        return tuple(self.tokens[before:]), finish
