"""A finished answer, and the assembly of one from the engine's updates."""

from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal

from xrun.answer.acceptance import Acceptance, DraftStats
from xrun.answer.calls import Call, CallReader
from xrun.answer.reasoning import Piece, Splitter
from xrun.engine.request import Finish, Update
from xrun.prompt.messages import Message, assistant_message

if TYPE_CHECKING:
    from xrun.answer.constraint import SchemaConstraint
    from xrun.answer.vocabulary import Vocabulary

FinishReason = Literal["stop", "length", "tool_calls", "error"]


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
    reasoning: str | None  # None if the model did not reason.
    token_ids: list[int]  # Those of the reasoning, and the one that ended the answer, included.
    finish_reason: FinishReason
    context_exhausted: bool  # "length" was the end of the context, and not max_tokens.
    unanswered: bool  # It ended while the model reasoned, or right afterwards.
    error: str | None
    usage: Usage
    timings: Timings
    speculation: DraftStats | None
    tool_calls: list[Call] = field(default_factory=list)  # As OpenAI's.
    logprobs: list[dict[str, Any]] | None = None  # OpenAI's `content`: one for each token id.
    schema_incomplete: bool = False  # It ended before the JSON did.

    @property
    def message(self) -> Message:
        """The answer as the next message of its conversation."""
        return assistant_message(self.text, self.reasoning, self.tool_calls)

    def __str__(self) -> str:
        return self.text


class Answer:
    """One request in progress. `unread` gathers its pieces, and `completion` is set at its end."""

    def __init__(
        self,
        splitter: Splitter,
        prompt_tokens: int,
        method: str | None = None,
        drafts: int = 0,
        *,
        reader: CallReader | None = None,
        constraint: "SchemaConstraint | None" = None,
        vocabulary: "Vocabulary | None" = None,  # Given when log-probabilities are wanted.
    ) -> None:
        self.unread: deque[Piece] = deque()
        self.completion: Completion | None = None
        self._splitter = splitter
        self._reader, self._constraint, self._vocabulary = reader, constraint, vocabulary
        self._logprobs: list[dict[str, Any]] = []
        self._method, self._drafts = method, drafts
        self._acceptance = Acceptance()
        self._pieces: list[Piece] = []
        self._tokens: list[int] = []
        self._prompt_tokens = prompt_tokens
        self._cached = self._prefilled = 0
        self._prefill_s = 0.0
        self._started = self._first_token = self._last_token = perf_counter()

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if not piece.is_reasoning)

    @property
    def reasoning(self) -> str | None:
        if not self._splitter.reasoned:
            return None
        return "".join(piece.text for piece in self._pieces if piece.is_reasoning)

    @property
    def tool_calls(self) -> list[Call]:
        return list(self._reader.calls) if self._reader else []

    @property
    def prefill(self) -> tuple[int, int]:
        return self._cached + self._prefilled, self._prompt_tokens

    def take(self, update: Update, step_s: float) -> None:
        self._count(update, step_s)
        before = len(self._tokens)
        for number, token in enumerate(update.tokens, 1):
            self._tokens.append(token)
            if self._vocabulary:
                self._logprobs.append(self._vocabulary.describe(token, update.logprobs[number - 1]))
            # A stop token is no part of the text, even where the tokenizer would print it.
            if not (update.finish == "stop" and number == len(update.tokens)):
                self._emit(self._splitter.push(token))
            if self._splitter.stopped:
                break
        self._acceptance.count(update, len(self._tokens) - before)
        if update.finish is not None and not self._splitter.stopped:
            self._emit(self._splitter.flush())
        if finish := "stop" if self._splitter.stopped else update.finish:
            self._finish(finish, update.error)

    def _count(self, update: Update, step_s: float) -> None:
        self._cached += update.cached
        if update.prefilled:
            self._prefilled += update.prefilled
            self._prefill_s += step_s
        if update.tokens:
            self._last_token = perf_counter()
            if not self._tokens:
                self._first_token = self._last_token

    def _emit(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self._reader and not piece.is_reasoning:
                piece = Piece(self._reader.push(piece.text), is_reasoning=False)
            self._add(piece)

    def _add(self, piece: Piece) -> None:
        if piece.text:
            self._pieces.append(piece)
            self.unread.append(piece)

    def _finish(self, finish: Finish, error: str | None) -> None:
        if self._reader:
            self._add(Piece(self._reader.flush(), is_reasoning=False))
        if self._constraint and self._constraint.error and finish != "error":
            finish, error = "error", self._constraint.error
        text, calls, splitter, method = self.text, self.tool_calls, self._splitter, self._method
        reason: FinishReason = "length" if finish == "context" else finish
        self.completion = Completion(
            text=text,
            reasoning=self.reasoning,
            unanswered=splitter.reasoned and not (text.strip() or calls or splitter.stopped),
            speculation=self._acceptance.summary(method, self._drafts) if method else None,
            token_ids=self._tokens,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            tool_calls=calls,
            logprobs=self._logprobs if self._vocabulary else None,
            schema_incomplete=bool(self._constraint and not self._constraint.complete),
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
