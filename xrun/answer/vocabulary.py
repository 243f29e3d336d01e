"""Tokens as bytes, which grammars and log-probabilities need, since a character can span tokens."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from xrun.answer.detokenizer import Tokens
from xrun.answer.schema import MAX_PROPERTIES, refusal, summary
from xrun.engine.request import Logprobs
from xrun.errors import ModelError

Mask = NDArray[np.int32]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.
# At a key the parser holds four items for each optional property. Its own limit is 2,000.
_LIMITS = LLParserLimits(max_items_in_row=5 * MAX_PROPERTIES)


class Vocabulary:
    """`size` is the model's, which is often padded beyond the tokenizer's."""

    def __init__(self, tokenizer: Tokens, size: int, stop_ids: frozenset[int]) -> None:
        self.name = tokenizer.name
        self.stop_ids = frozenset(token for token in stop_ids if token < size)
        self._backend = tokenizer.transformers.backend_tokenizer
        self._size = size
        self._compiled = lru_cache(maxsize=16)(self._compile)

    @cached_property
    def guide(self) -> LLTokenizer:
        """Made only when needed, since a large vocabulary takes a second."""
        size = max(self._size, max(self._backend.get_vocab().values()) + 1)
        try:
            return LLTokenizer(self._backend.to_str(), size, sorted(self.stop_ids) or None)
        except ValueError as error:
            raise ModelError(
                f"llguidance cannot read the tokenizer of {self.name}: {summary(str(error))}.\n"
                "Ask without a schema or logprobs, or choose another model."
            ) from error

    def matcher(self, grammar: str) -> LLMatcher:
        """A matcher for one answer. The grammar is compiled once."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.guide, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise refusal(matcher.get_error())
        return matcher

    def ready(self) -> Self:
        """Read the tokenizer now, so that a fault in it cannot interrupt a step."""
        _ = self.guide
        return self

    @cached_property
    def stopping(self) -> Mask:
        return self.mask_of(*self.stop_ids)

    @cached_property
    def going_on(self) -> Mask:
        return self._packed(np.ones(self._size, np.bool_)) & ~self.stopping

    def mask_of(self, *tokens: int) -> Mask:
        allowed = np.zeros(self._size, np.bool_)
        allowed[list(tokens)] = True
        return self._packed(allowed)

    def spelling(self, token: int) -> str:
        text: str = self._backend.decode([token], skip_special_tokens=False)
        return text

    def control_id(self, spelling: str) -> int | None:
        """llguidance has its own idea of which tokens are no text: all added ones in < and >."""
        token: int | None = self._backend.token_to_id(spelling)
        return token if token is not None and self.guide.is_special_token(token) else None

    def control_ranges(self, but: Iterable[int]) -> str:
        """The control tokens that do not stop, as Lark lists them."""
        added = self._backend.get_added_tokens_decoder().keys() - self.stop_ids - set(but)
        tokens = {token for token in added if self.guide.is_special_token(token)}
        firsts = sorted(token for token in tokens if token - 1 not in tokens)
        lasts = sorted(token for token in tokens if token + 1 not in tokens)
        return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))

    def describe(self, token: int, logprobs: Logprobs | None) -> dict[str, Any]:
        """One entry of OpenAI's `logprobs.content`. Nothing predicts a prompt's first token."""
        if logprobs is None:
            return self._entry(token, 0) | {"logprob": None, "top_logprobs": []}
        top = [self._entry(*each) for each in logprobs.top]
        return self._entry(token, logprobs.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        padding = self._backend.id_to_token(token) is None
        data = b"" if padding else self.guide.decode_bytes([token])
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(data),
        }

    def _packed(self, allowed: NDArray[np.bool_]) -> Mask:
        whole_words = np.pad(allowed, (0, -self._size % 32))
        return np.packbits(whole_words, bitorder="little").view(np.int32)
