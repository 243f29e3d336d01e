"""The calls of llguidance that need a tokenizer. They run in sandboxes, and keep their state there.

A model's sandbox reads the tokenizer. A fork of it compiles each grammar, and a fork of that
follows each answer.
"""

from collections.abc import Mapping, Sequence
from time import process_time
from typing import TYPE_CHECKING, NamedTuple

from xrun.answer.grammar.schema import MAX_PROPERTIES, refusal, summary
from xrun.errors import ModelError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# At a key the parser holds four items for each optional property. Its own limit is 2,000.
_MOST_ITEMS = 5 * MAX_PROPERTIES
# The usual 200,000 is too little for a pattern with a few look-aheads. Time has its own limit.
_STEP_FUEL = 20_000_000


class State(NamedTuple):
    """Of a matcher, after some tokens. Once it has an `error`, its mask is empty."""

    mask: bytes = b""
    accepting: bool = False
    stopped: bool = False  # Nothing can follow.
    error: str | None = None
    seconds: float = 0.0  # of processor time that this took


class _Held:
    tokenizer: "LLTokenizer"
    matcher: "LLMatcher"


def read_tokenizer(
    name: str, text: str, size: int, stop_ids: list[int], added: Mapping[str, int]
) -> dict[str, int]:
    """Return the added tokens that llguidance never takes for text: all those in < and >."""
    from llguidance import LLTokenizer

    try:
        _Held.tokenizer = tokenizer = LLTokenizer(text, size, stop_ids or None)
    except ValueError as error:
        raise ModelError(
            f"llguidance cannot read the tokenizer of {name}: {summary(str(error))}.\n"
            "Ask without a schema or logprobs, or choose another model."
        ) from error
    return {spelling: x for spelling, x in added.items() if tokenizer.is_special_token(x)}


def token_bytes() -> list[bytes]:
    return [_Held.tokenizer.decode_bytes([x]) for x in range(_Held.tokenizer.vocab_size)]


def compile_grammar(grammar: str) -> State:
    """Return the state before the first token."""
    from llguidance import LLMatcher, LLParserLimits

    limits = LLParserLimits(max_items_in_row=_MOST_ITEMS, step_lexer_fuel=_STEP_FUEL)
    _Held.matcher = LLMatcher(_Held.tokenizer, grammar, log_level=0, limits=limits)
    state = move(0, [])
    if state.error:
        raise refusal(_Held.matcher.get_error())
    return state


def move(back: int, tokens: Sequence[int], masked: bool = True) -> State:
    """Take back some tokens, and consume others."""
    matcher, started = _Held.matcher, process_time()
    if back:
        matcher.rollback(back)
    for token in tokens:
        matcher.consume_token(token)
    mask = matcher.compute_bitmask() if masked else b""
    if matcher.is_error():
        return State(error=summary(matcher.get_error()))
    return State(mask, matcher.is_accepting(), matcher.is_stopped(), None, process_time() - started)
