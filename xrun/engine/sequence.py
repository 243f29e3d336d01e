"""A request on its way through the engine."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from xrun.engine.images import PromptImages
from xrun.engine.ngram import NgramDrafter
from xrun.engine.request import Finish, Request
from xrun.kernels.ops.sample import NOT_FINITE
from xrun.plan import Plan


class Sequence:
    def __init__(self, id: int, request: Request, plan: Plan) -> None:
        self.id, self.request, context = id, request, plan.max_model_len
        self.images = PromptImages(request, plan)
        self.tokens = list(request.prompt)
        self.length = 0  # how many of the tokens the cache holds
        self.cached = 0  # how many it held from the start, until that is reported
        self.pauses: list[int] = []  # lengths at which prefill stops for a snapshot
        self.drafts: list[int] = []
        self.drafter: NgramDrafter | None = None
        self.slot = -1
        self.pages: list[int] = []
        wanted = len(self.tokens) + (request.max_tokens or context)
        self.limit = min(wanted, context)
        self._at_limit: Finish = "length" if wanted <= context else "context"

    @property
    def unread_prompt(self) -> int:
        return max(len(self.request.prompt) - self.length, 0)

    def propose(self, drafts: Iterable[int]) -> None:
        """Keep as many as could be of use: a step gives one token more than it accepts."""
        self.drafts = list(drafts)[: self.limit - len(self.tokens) - 1]
        if NOT_FINITE in self.drafts:
            del self.drafts[self.drafts.index(NOT_FINITE) :]

    def masks(self) -> list[NDArray[np.int32] | None]:
        """For the next step. Drafts that the constraint forbids are dropped."""
        if self.request.constraint is None:
            return []
        masks = self.request.constraint.masks(self.drafts)
        del self.drafts[len(masks) - 1 :]
        return masks

    def extend(self, samples: Iterable[int]) -> tuple[tuple[int, ...], Finish | None]:
        """Take samples until one differs from its draft or ends the answer. Gives those taken."""
        before = len(self.tokens)
        finish: Finish | None = None
        for token, draft in zip(samples, [*self.drafts, None], strict=False):
            if token == NOT_FINITE:
                finish = "error"
                break
            self.tokens.append(token)
            if token in self.request.stop_ids or len(self.tokens) == self.limit:
                finish = "stop" if token in self.request.stop_ids else self._at_limit
            if finish or token != draft:
                break
        self.length = len(self.tokens) - 1
        if self.request.constraint:
            self.request.constraint.advance(self.tokens[before:])
        return tuple(self.tokens[before:]), finish
