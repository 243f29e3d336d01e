"""Limits an answer token by token: its reasoning to a budget, and what follows to a grammar."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from xrun.answer.grammar.guidance import State
from xrun.answer.grammar.matcher import Compiled, Matcher
from xrun.answer.grammar.schema import AFTER_REASONING, to_grammar
from xrun.answer.reasoning import Tags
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
    matchers: tuple[Matcher, ...] = ()  # one for each grammar that the answer still fits
    thought: int = 0  # tokens of reasoning
    last: int | None = None  # of them
    owed: tuple[int, ...] = ()  # the tokens that have to come next


class AnswerConstraint:
    """The engine's `Constraint` for one answer. Without `tags` the model may not reason.

    With an `alternative`, the answer fits either grammar. One grammar for both would not do:
    llguidance's lexer is greedy, so a call's `{"name": ` would shut out other JSON at its `{"`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: Grammar | None,
        tags: Tags | None,
        budget: int | None = None,
        may_call: bool = False,
        *,
        alternative: Grammar | None = None,
    ) -> None:
        if grammar and not vocabulary.stop_ids:
            raise ModelError(
                f"{vocabulary.name} names no end-of-sequence token, so an answer to a schema "
                "could never end.\nSet eos_token_id in its generation_config.json."
            )
        self.error: str | None = None  # Set when the grammar gave up, which ends the answer.
        self.passed_limit = False  # That error is a limit which the grammar has passed.
        self._vocabulary, self._tags, self._budget = vocabulary, tags, budget
        self._stopped, self._may_call = False, may_call
        grammars = [each for each in (grammar, alternative) if each]
        self._after_thought = tuple(vocabulary.matcher(x(True)) for x in grammars if tags)
        self._direct: tuple[Matcher, ...] = ()
        self._place = _Place(_Phase.THINKING)
        if tags and tags.channels:  # Such a model always reasons first.
            self._place = _Place(_Phase.THINKING, owed=tags.channels.to_analysis)
        elif not (tags and tags.opened):
            self._direct = tuple(vocabulary.matcher(each(False)) for each in grammars)
            self._place = _Place(_Phase.CHOOSING if tags else _Phase.ANSWERING, self._direct)

    @property
    def complete(self) -> bool:
        """Whether the answer is all that was asked for. It has ended, so its sandboxes end too."""
        complete = self._is_whole()
        for matcher in (*self._direct, *self._after_thought):
            matcher.close()
        return complete

    @property
    def grammars(self) -> list[Compiled]:
        return [matcher.compiled for matcher in (*self._direct, *self._after_thought)]

    def is_ready(self) -> bool:
        """Whether `masks` would not wait long. If not, its work goes on in the background."""
        return all(matcher.is_ready() for matcher in self._place.matchers)

    def masks(self, drafts: Sequence[int]) -> list[Mask | None]:
        place, consumers = self._place, list[Matcher]()
        masks = [mask := self._mask(place)]
        for draft in drafts:
            if draft in self._vocabulary.stop_ids or not _allows(mask, draft):
                break
            if any(each.is_slow for each in place.matchers):  # Each draft would cost a mask.
                break
            place, moved = self._consume(place, draft)
            consumers += moved
            if not all(each.is_ready() and not each.is_slow for each in place.matchers):
                break
            masks.append(mask := self._mask(place))
        for matcher in set(consumers):
            matcher.rollback(consumers.count(matcher))
        return masks

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            matchers = self._place.matchers
            if not (matchers and token in self._vocabulary.stop_ids):
                self._place, _ = self._consume(self._place, token)
            elif any(each.state(masked=False).accepting for each in matchers):
                self._stopped = True
            else:
                self._give_up("no token can continue it")
        for matcher in (*self._direct, *self._after_thought):
            if matcher not in self._place.matchers:
                matcher.close()
            elif matcher.error:
                self._give_up(matcher.error, matcher.is_lost)
                self.passed_limit = not matcher.is_lost
            elif not (self._stopped or self.error):
                matcher.prefetch()

    def _is_whole(self) -> bool:
        return True

    def _consume(self, place: _Place, token: int) -> tuple[_Place, tuple[Matcher, ...]]:
        """Return the next place, and the matchers that have moved."""
        phase, matchers, tags = place.phase, place.matchers, self._tags
        if place.owed:
            return place._replace(owed=place.owed[1:]), ()
        if tags and token == tags.opening and self._opens_thought(place, tags):
            return _Place(_Phase.THINKING, thought=place.thought), ()
        if tags and phase is _Phase.THINKING:
            if token != tags.closing:
                return _Place(phase, (), place.thought + 1, token), ()
            if not (self._after_thought or self._is_spent(place)):
                return _Place(_Phase.ANSWERING, thought=place.thought), ()
            ways = tags.channels
            owed = ways.to_channel + (() if self._may_call else ways.to_final) if ways else ()
            return _Place(_Phase.OWING, self._after_thought, place.thought, owed=owed), ()
        if len(matchers) > 1:
            fitting = tuple(each for each in matchers if _allows(_bits(each.state()), token))
            matchers = fitting or matchers
        for matcher in matchers:
            matcher.consume(token)
        if phase is not _Phase.ANSWERING and self._says_something(token):
            phase = _Phase.ANSWERING
        return _Place(phase, matchers, place.thought), matchers

    def _opens_thought(self, place: _Place, tags: Tags) -> bool:
        """A later thought counts too, unless its tag is text that an answer may merely quote."""
        if place.phase is _Phase.CHOOSING:
            return True
        is_free = place.phase is not _Phase.THINKING and not (place.matchers or tags.channels)
        return is_free and self._vocabulary.is_hidden(tags.opening)

    def _says_something(self, token: int) -> bool:
        """Such as the tag of a call, which `decode` may leave out."""
        return bool(self._vocabulary.spelling(token).strip())

    def _is_spent(self, place: _Place) -> bool:
        return self._budget is not None and place.thought >= self._budget

    def _mask(self, place: _Place) -> Mask | None:
        vocabulary, phase, tags = self._vocabulary, place.phase, self._tags
        going_on = vocabulary.going_on
        if place.owed:
            return vocabulary.mask_of(place.owed[0])
        if tags and phase is _Phase.THINKING:
            if self._is_spent(place):
                return vocabulary.mask_of(self._closing_token(tags, place.last))
            return going_on if self._after_thought else None
        states = [matcher.state() for matcher in place.matchers]
        if not states and phase is _Phase.OWING and tags and tags.channels and self._may_call:
            return going_on & ~vocabulary.mask_of(tags.channels.to_analysis[1])  # It is spent.
        if not states and tags and phase is not _Phase.CHOOSING and self._is_spent(place):
            allowed = going_on if phase is _Phase.OWING else going_on | vocabulary.stopping
            return allowed if tags.channels else allowed & ~vocabulary.mask_of(tags.opening)
        if not states:
            return going_on if phase is _Phase.OWING else None
        if any(state.error for state in states):
            return vocabulary.stopping
        # A stop token ends the answer even if it is also text that the grammar would take.
        mask = reduce(np.bitwise_or, map(_bits, states))[: len(going_on)] & going_on
        if tags and phase is _Phase.CHOOSING:
            mask |= vocabulary.mask_of(tags.opening)
        accepting = any(state.accepting for state in states)
        if (accepting and phase is not _Phase.OWING) or not mask.any():
            mask |= vocabulary.stopping
        return mask

    def _closing_token(self, tags: Tags, last: int | None) -> int:
        broken = last is not None and self._vocabulary.spelling(last).endswith("\n")
        return tags.closing if broken or tags.line_break is None else tags.line_break

    def _give_up(self, reason: str, is_lost: bool = False) -> None:
        fix = "Ask again." if is_lost else "Simplify its patterns, bounds or alternatives."
        self.error = f"The schema could not be followed to its end: {reason}.\n{fix}"


class SchemaConstraint(AnswerConstraint):
    """The answer is JSON that fits the schema, or else what the grammar of `calls` allows."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        schema: Mapping[str, Any],
        tags: Tags | None,
        budget: int | None = None,
        calls: Grammar | None = None,
    ) -> None:
        def grammar(after_reasoning: bool) -> str:
            if calls and tags and tags.channels:  # The model chooses the channel.
                return to_grammar(schema, f'"final" <[{tags.channels.to_final[-1]}]> ')
            return to_grammar(schema, AFTER_REASONING if after_reasoning else "")

        super().__init__(vocabulary, grammar, tags, budget, bool(calls), alternative=calls)
        self._of_calls = (self._direct + self._after_thought)[1::2] if calls else ()

    def _is_whole(self) -> bool:
        """A bare number has not ended, until a stop token follows it."""
        if self.error or self._stopped:
            return not self.error
        states = {each: each.state(masked=False) for each in self._place.matchers}
        return any(
            x.accepting if each in self._of_calls else x.stopped for each, x in states.items()
        )


def _bits(state: State) -> Mask:
    return np.frombuffer(state.mask, np.int32)


def _allows(mask: Mask | None, token: int) -> bool:
    if mask is None:
        return True
    return 0 <= token < 32 * len(mask) and bool(int(mask[token // 32]) >> token % 32 & 1)
