"""Tokens as bytes, which grammars and log-probabilities need, since a character can span tokens."""

from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from xrun.answer.detokenizer import Tokens
from xrun.answer.grammar import guidance
from xrun.answer.grammar.bounded import Bounded, Once, root
from xrun.answer.grammar.call_rules import ControlTokens
from xrun.answer.grammar.matcher import Compiled, Matcher
from xrun.checkpoint.gguf.config import ALIAS_MARK
from xrun.engine.request import Logprobs
from xrun.io.sandbox import Quota, Sandbox, address_space

Mask = NDArray[np.int32]
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class _Guide(NamedTuple):
    """A sandbox that has read the tokenizer."""

    sandbox: Sandbox
    controls: ControlTokens

    @property
    def is_alive(self) -> bool:
        return self.sandbox.is_alive


class Vocabulary:
    """Threads may share it. `size` is the model's, which is often padded beyond the tokenizer's."""

    def __init__(self, tokenizer: Tokens, size: int, stop_ids: frozenset[int]) -> None:
        self.name = tokenizer.name
        self.stop_ids = frozenset(token for token in stop_ids if token < size)
        self._backend = tokenizer.transformers.backend_tokenizer
        self._size = size
        # Made only when needed, since a large vocabulary takes a second. These do not refer back
        # to the vocabulary, so that their sandboxes end as soon as it is dropped.
        self._guide = guide = Once(partial(_read, self.name, self._backend, size, self.stop_ids))
        self._compiled = Bounded(partial(_compile, guide))
        self._bytes = Once(lambda: guide().sandbox.fork().call(None, guidance.token_bytes))

    def matcher(self, grammar: str) -> Matcher:
        """A matcher for one answer. The grammar is compiled once."""
        return Matcher(self._compiled(grammar))

    def ready(self) -> Self:
        """Read the tokenizer now, so that a fault in it cannot interrupt a step."""
        self._bytes()
        return self

    @property
    def controls(self) -> ControlTokens:
        return self._guide().controls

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

    def is_hidden(self, token: int) -> bool:
        """Whether decoding leaves it out."""
        return not self._backend.decode([token], skip_special_tokens=True)

    def describe(self, token: int, logprobs: Logprobs | None) -> dict[str, Any]:
        """One entry of OpenAI's `logprobs.content`. Nothing predicts a prompt's first token."""
        if logprobs is None:
            return self._entry(token, 0) | {"logprob": None, "top_logprobs": []}
        top = [self._entry(*each) for each in logprobs.top]
        return self._entry(token, logprobs.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        piece = self._backend.id_to_token(token)
        if piece and ALIAS_MARK in piece:  # Another id has this spelling, and so its bytes.
            token = self._backend.token_to_id(piece.partition(ALIAS_MARK)[0])
        data = b"" if piece is None else self._bytes()[token]
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(logprob, _LEAST_LOGPROB),
            "bytes": list(data),
        }

    def _packed(self, allowed: NDArray[np.bool_]) -> Mask:
        whole_words = np.pad(allowed, (0, -self._size % 32))
        return np.packbits(whole_words, bitorder="little").view(np.int32)


def _read(name: str, backend: Any, size: int, stop_ids: frozenset[int]) -> _Guide:
    added = {x.content: token for token, x in backend.get_added_tokens_decoder().items()}
    size = max(size, max(backend.get_vocab().values()) + 1)
    sandbox = root().fork()
    controls = sandbox.call(
        None, guidance.read_tokenizer, name, backend.to_str(), size, sorted(stop_ids), added
    )
    return _Guide(sandbox, ControlTokens(controls, stop_ids))


def _compile(guide: Once[_Guide], quota: Quota, grammar: str) -> Compiled:
    sandbox = guide().sandbox.fork()
    before = sandbox.call(None, address_space)
    start = sandbox.call(quota, guidance.compile_grammar, grammar)
    return Compiled(sandbox, start, sandbox.call(None, address_space) - before)
