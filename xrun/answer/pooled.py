"""Collects the vectors of one call's texts, as embeddings or as a ranking."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xrun.checkpoint.pooling import Pooling
from xrun.engine.loop import Loop
from xrun.engine.request import Request, Update
from xrun.errors import RunError


class Ranked(NamedTuple):
    index: int  # type: ignore[assignment]  # the document's place in the call's list
    relevance_score: float


class PooledCall:
    """`done` ends once every text has its vector, or with the first text's error."""

    def __init__(self, requests: Sequence[Request], pooling: Pooling, width: int) -> None:
        self.requests, self.pooling, self.width = requests, pooling, width
        self.tokens = sum(len(each.prompt) for each in requests)
        self.done = Future[None]()
        self.done.set_running_or_notify_cancel()
        self._vectors = np.empty((len(requests), width), np.float32)
        self._left, self._cancels = len(requests), list[partial[None]]()
        self._is_cancelled = False

    def submit(self, loop: Loop) -> None:
        if not self.requests:
            self.done.set_result(None)
        for index, request in enumerate(self.requests):
            self._cancels.append(
                partial(loop.cancel, loop.submit(request, partial(self._take, index)))
            )
        if self._is_cancelled:  # A client can leave while its texts are being submitted.
            self.cancel()

    def cancel(self) -> None:
        """Drop the texts that the engine has not finished."""
        self._is_cancelled = True
        with suppress(IndexError):
            while self._left:
                self._cancels.pop()()

    def embeddings(self) -> NDArray[np.float32]:
        vectors = self._vectors
        if self.pooling.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def ranking(self, top_n: int | None) -> list[Ranked]:
        logits = self._vectors[:, 0].astype(np.float64)
        scores = np.exp(-np.logaddexp(0, -logits)) if self.pooling.sigmoid else logits
        best_first = np.argsort(-logits, kind="stable")[:top_n]
        return [Ranked(index, float(scores[index])) for index in best_first.tolist()]

    def _take(self, index: int, update: Update) -> None:
        if self.done.done() or not update.finish:
            return
        if update.vector is None:
            self.done.set_exception(update.cause or RunError(update.error or "A text failed."))
            return
        # A slice of the first values is a shorter embedding, which `dimensions` asks for.
        self._vectors[index] = update.vector[: self.width]
        self._left -= 1
        if not self._left:
            self.done.set_result(None)
