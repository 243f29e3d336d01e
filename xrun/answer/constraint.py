"""Limits an answer token by token: its reasoning to a budget, and what follows to a grammar."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher

from xrun.answer.reasoning import Tags
from xrun.answer.schema import summary, to_grammar
from xrun.answer.vocabulary import Mask, Vocabulary
from xrun.errors import ModelError

Grammar = Callable[[bool], str]  # told whether the answer follows reasoning


class _Phase(Enum):
    CHOOSING = auto()  # The model may still open its reasoning.
    THINKING = auto()
    OWING = auto()  # The reasoning is closed, and the model may not stop before it says something.
    ANSWERING = auto()


class _Place(NamedTuple):
    phase: _Phase
    matcher: LLMatcher | None = None
    thought: int = 0  # tokens of reasoning
    last: int | None = None  # of them
    owed: tuple[int, ...] = ()  # the tokens that have to come next


class AnswerConstraint:
    """The engine's `Constraint` for one answer. Without `tags` the model may not reason."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: Grammar | None,
        tags: Tags | None,
        budget: int | None = None,
        may_call: bool = False,
    ) -> None:
        if grammar and not vocabulary.stop_ids:
            raise ModelError(
                f"{vocabulary.name} names no end-of-sequence token, so an answer to a schema "
                "could never end.\nSet eos_token_id in its generation_config.json."
            )
        self.error: str | None = None  # Set when the grammar gave up, which ends the answer.
        self._vocabulary, self._tags, self._budget = vocabulary, tags, budget
        self._stopped, self._may_call = False, may_call
        self._after_thought = vocabulary.matcher(grammar(True)) if grammar and tags else None
        self._place = _Place(_Phase.THINKING)
        if tags and tags.channels:  # Such a model always reasons first.
            self._place = _Place(_Phase.THINKING, owed=tags.channels.to_analysis)
        elif not (tags and tags.opened):
            direct = vocabulary.matcher(grammar(False)) if grammar else None
            self._place = _Place(_Phase.CHOOSING if tags else _Phase.ANSWERING, direct)

    @property
    def complete(self) -> bool:
        """Whether the answer is all that was asked for, wherever it ends."""
        return True

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        place, consumers = self._place, []
        masks = [mask := self._mask(place)]
        for draft in drafts:
            if draft in self._vocabulary.stop_ids or not _allows(mask, draft):
                break
            place, consumer = self._consume(place, draft)
            consumers += [consumer] if consumer else []
            masks.append(mask := self._mask(place))
        for matcher in set(consumers):
            matcher.rollback(consumers.count(matcher))
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            matcher = self._place.matcher
            if not (matcher and token in self._vocabulary.stop_ids):
                self._place, _ = self._consume(self._place, token)
            elif matcher.is_accepting():
                self._stopped = True
            else:
                self._give_up("no token can continue it")
        if (matcher := self._place.matcher) and matcher.is_error():
            self._give_up(summary(matcher.get_error()))

    def _consume(self, place: _Place, token: int) -> tuple[_Place, LLMatcher | None]:
        """Return the next place, and the matcher that has moved."""
        phase, matcher, tags = place.phase, place.matcher, self._tags
        if place.owed:
            return place._replace(owed=place.owed[1:]), None
        if tags and phase is _Phase.CHOOSING and token == tags.opening:
            return _Place(_Phase.THINKING), None
        if tags and phase is _Phase.THINKING:
            if token != tags.closing:
                return _Place(phase, None, place.thought + 1, token), None
            if not (self._after_thought or self._is_spent(place)):
                return _Place(_Phase.ANSWERING), None
            ways = tags.channels
            owed = ways.to_channel + (() if self._may_call else ways.to_final) if ways else ()
            return _Place(_Phase.OWING, self._after_thought, owed=owed), None
        if matcher:
            matcher.consume_token(token)
        if phase is not _Phase.ANSWERING and self._says_something(token):
            phase = _Phase.ANSWERING
        return _Place(phase, matcher), matcher

    def _says_something(self, token: int) -> bool:
        """Such as the tag of a call, which `decode` may leave out."""
        return bool(self._vocabulary.spelling(token).strip())

    def _is_spent(self, place: _Place) -> bool:
        return self._budget is not None and place.thought >= self._budget

    def _mask(self, place: _Place) -> Mask | None:
        vocabulary, phase, matcher, tags = self._vocabulary, place.phase, place.matcher, self._tags
        going_on = vocabulary.going_on
        if place.owed:
            return vocabulary.mask_of(place.owed[0])
        if tags and phase is _Phase.THINKING:
            if self._is_spent(place):
                return vocabulary.mask_of(self._closing_token(tags, place.last))
            return going_on if self._after_thought else None
        if matcher is None and phase is _Phase.OWING and tags and tags.channels and self._may_call:
            return going_on & ~vocabulary.mask_of(tags.channels.to_analysis[1])  # It is spent.
        if matcher is None:
            return going_on if phase is _Phase.OWING else None
        # A stop token ends the answer even if it is also text that the grammar would take.
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(going_on)] & going_on
        if tags and phase is _Phase.CHOOSING:
            mask |= vocabulary.mask_of(tags.opening)
        if (matcher.is_accepting() and phase is not _Phase.OWING) or not mask.any():
            mask |= vocabulary.stopping
        return mask

    def _closing_token(self, tags: Tags, last: int | None) -> int:
        broken = last is not None and self._vocabulary.spelling(last).endswith("\n")
        return tags.closing if broken or tags.line_break is None else tags.line_break

    def _give_up(self, reason: str) -> None:
        self.error = (
            f"The schema could not be followed to its end: {reason}.\n"
            "Simplify its patterns, bounds or alternatives."
        )


class SchemaConstraint(AnswerConstraint):
    def __init__(
        self,
        vocabulary: Vocabulary,
        schema: Mapping[str, Any],
        tags: Tags | None,
        budget: int | None = None,
    ) -> None:
        super().__init__(vocabulary, lambda x: to_grammar(schema, after_reasoning=x), tags, budget)

    @property
    def complete(self) -> bool:
        """Whether the JSON has ended. A bare number has not, until a stop token follows it."""
        matcher = self._place.matcher
        return matcher is not None and not self.error and (self._stopped or matcher.is_stopped())


def _allows(mask: Mask | None, token: int) -> bool:
    if mask is None:
        return True
    return 0 <= token < 32 * len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
