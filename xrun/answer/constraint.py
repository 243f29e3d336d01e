"""Holds an answer to its schema, token by token, and leaves the reasoning before it free."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
from llguidance import LLMatcher

from xrun.answer.reasoning import Tags
from xrun.answer.schema import summary, to_grammar
from xrun.answer.vocabulary import Mask, Vocabulary
from xrun.errors import ModelError


class _Phase(Enum):
    CHOOSING = auto()  # The first token either opens the reasoning or starts the JSON.
    THINKING = auto()
    ANSWERING = auto()
    ANSWERING_AFTER_THOUGHT = auto()


class SchemaConstraint:
    """The engine's `Constraint` for one answer. Without `tags` the model may not reason."""

    def __init__(
        self, vocabulary: Vocabulary, schema: Mapping[str, Any], tags: Tags | None
    ) -> None:
        if not vocabulary.stop_ids:
            raise ModelError(
                f"{vocabulary.name} names no end-of-sequence token, so an answer to a schema "
                "could never end.\nSet eos_token_id in its generation_config.json."
            )
        self.error: str | None = None  # Set when the grammar gave up, which ends the answer.
        self._vocabulary, self._tags = vocabulary, tags
        self._stopped = False
        self._direct = self._after_thought = vocabulary.matcher(to_grammar(schema))
        self._phase = _Phase.ANSWERING
        if tags:
            self._after_thought = vocabulary.matcher(to_grammar(schema, after_reasoning=True))
            self._phase = _Phase.THINKING if tags.opened else _Phase.CHOOSING

    @property
    def complete(self) -> bool:
        """Whether the JSON has ended. A bare number has not, until a stop token follows it."""
        matcher = self._matcher(self._phase)
        return matcher is not None and not self.error and (self._stopped or matcher.is_stopped())

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        phase, consumed = self._phase, 0
        masks: list[Mask | None] = [mask := self._mask(phase)]
        for draft in drafts:
            if draft in self._vocabulary.stop_ids or not _allows(mask, draft):
                break
            phase, by_matcher = self._consume(phase, draft)
            consumed += by_matcher
            masks.append(mask := self._mask(phase))
        if consumed and (matcher := self._matcher(phase)):
            matcher.rollback(consumed)
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            matcher = self._matcher(self._phase)
            if token not in self._vocabulary.stop_ids:
                self._phase, _ = self._consume(self._phase, token)
            elif matcher and matcher.is_accepting():
                self._stopped = True
            else:
                self._give_up("no token can continue it")
        if (matcher := self._matcher(self._phase)) and matcher.is_error():
            self._give_up(summary(matcher.get_error()))

    def _matcher(self, phase: _Phase) -> LLMatcher | None:
        if phase is _Phase.THINKING:
            return None
        return self._after_thought if phase is _Phase.ANSWERING_AFTER_THOUGHT else self._direct

    def _consume(self, phase: _Phase, token: int) -> tuple[_Phase, bool]:
        """Return the next phase, and whether the token was a part of the grammar."""
        if self._tags and phase is _Phase.CHOOSING:
            if token == self._tags.opening:
                return _Phase.THINKING, False
            phase = _Phase.ANSWERING
        if matcher := self._matcher(phase):
            matcher.consume_token(token)
            return phase, True
        closes = self._tags and token == self._tags.closing
        return _Phase.ANSWERING_AFTER_THOUGHT if closes else phase, False

    def _mask(self, phase: _Phase) -> Mask:
        going_on, stopping = self._vocabulary.going_on, self._vocabulary.stopping
        matcher = self._matcher(phase)
        if matcher is None:
            return going_on
        # A stop token ends the answer even if it is also text that the grammar would take.
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(going_on)] & going_on
        if self._tags and phase is _Phase.CHOOSING:
            mask |= self._vocabulary.mask_of(self._tags.opening)
        if matcher.is_accepting() or not mask.any():
            mask |= stopping
        return mask

    def _give_up(self, reason: str) -> None:
        self.error = (
            f"The schema could not be followed to its end: {reason}.\n"
            "Simplify its patterns, bounds or alternatives."
        )


def _allows(mask: Mask, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
