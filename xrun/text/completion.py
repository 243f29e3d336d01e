"""A finished answer, and the assembly of one from the engine's updates."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Literal

from xrun.engine.request import Finish, Update
from xrun.text.detokenizer import Detokenizer, StopStrings
from xrun.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True, kw_only=True)
class Timings:
    ttft_s: float  # From the request to its first token, time in the queue included.
    prefill_tokens_per_s: float
    decode_tokens_per_s: float  # After the first token; 0 for an answer of one token.


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]  # The token that ended the answer is included.
    finish_reason: Literal["stop", "length", "error"]
    context_exhausted: bool  # "length" was the end of the context, and not max_tokens.
    error: str | None
    usage: Usage
    timings: Timings

    def __str__(self) -> str:
        return self.text


class Answer:
    """One request in progress. `unread` gathers its text, and `completion` is set at its end."""

    def __init__(self, tokenizer: Tokenizer, prompt_tokens: int, stops: Sequence[str]) -> None:
        self.unread: deque[str] = deque()
        self.completion: Completion | None = None
        self._detokenizer = Detokenizer(tokenizer)
        self._stops = StopStrings(stops)
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._prompt_tokens = prompt_tokens
        self._cached = self._prefilled = 0
        self._prefill_s = 0.0
        self._started = self._first_token = self._last_token = perf_counter()

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def take(self, update: Update, step_s: float) -> None:
        self._count(update, step_s)
        for number, token in enumerate(update.tokens, 1):
            self._tokens.append(token)
            # A stop token is no part of the text, even where the tokenizer would print it.
            if not (update.finish == "stop" and number == len(update.tokens)):
                self._emit(self._stops.push(self._detokenizer.push(token)))
            if self._stops.found:
                self._finish("stop", None)
                return
        if update.finish is not None:
            self._emit(self._stops.push(self._detokenizer.flush()))
            self._emit(self._stops.flush())
            self._finish("stop" if self._stops.found else update.finish, update.error)

    def _count(self, update: Update, step_s: float) -> None:
        self._cached += update.cached
        if update.prefilled:
            self._prefilled += update.prefilled
            self._prefill_s += step_s
        if update.tokens:
            self._last_token = perf_counter()
            if not self._tokens:
                self._first_token = self._last_token

    def _emit(self, text: str) -> None:
        if text:
            self._pieces.append(text)
            self.unread.append(text)

    def _finish(self, finish: Finish, error: str | None) -> None:
        self.completion = Completion(
            text=self.text,
            token_ids=self._tokens,
            finish_reason="length" if finish == "context" else finish,
            context_exhausted=finish == "context",
            error=error if finish == "error" else None,
            usage=Usage(
                prompt_tokens=self._prompt_tokens,
                cached_tokens=self._cached,
                completion_tokens=len(self._tokens),
            ),
            timings=Timings(
                ttft_s=self._first_token - self._started,
                prefill_tokens_per_s=_rate(self._prefilled, self._prefill_s),
                decode_tokens_per_s=_rate(
                    len(self._tokens) - 1, self._last_token - self._first_token
                ),
            ),
        )


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0
