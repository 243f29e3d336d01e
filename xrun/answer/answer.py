"""One answer in progress: the engine's updates go in, and events come out."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING

from xrun.answer.acceptance import Acceptance
from xrun.answer.calls import Call, CallReader, ThoughtReader
from xrun.answer.channels import ChannelSplitter
from xrun.answer.completion import Completion, FinishReason, Timings, Usage
from xrun.answer.detokenizer import Tokens
from xrun.answer.events import End, PromptProgress, Reasoning, Sink, Text, TokenLogprobs, ToolCall
from xrun.answer.logprobs import LogprobTable
from xrun.answer.reasoning import Piece, Tags
from xrun.answer.splitter import Splitter, TagSplitter
from xrun.engine.request import Finish, Request, Update

if TYPE_CHECKING:
    from xrun.answer.grammar.constraint import AnswerConstraint
    from xrun.answer.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A request, and how to read its answer. It has state, so it serves once."""

    request: Request
    tokenizer: Tokens
    stops: Sequence[str] = ()
    tags: Tags | None = None
    calls: CallReader | None = None
    needs_call: bool = False
    one_call: bool = False  # The first call ends the answer.
    constraint: "AnswerConstraint | None" = None
    vocabulary: "Vocabulary | None" = None  # given when log-probabilities are wanted
    draft_method: str | None = None
    drafts: int = 0


class Answer:
    def __init__(self, prepared: Prepared, sink: Sink) -> None:
        self.completion: Completion | None = None
        self.progress = PromptProgress(0, len(prepared.request.prompt))
        self.tool_calls: list[Call] = []
        self._prepared, self._sink = prepared, sink
        self._splitter = _splitter(prepared)
        self._thoughts: ThoughtReader | None = None  # while the last piece is reasoning
        self._logprobs: LogprobTable | None = None
        self._prompt_logprobs: LogprobTable | None = None
        request, vocabulary = prepared.request, prepared.vocabulary
        if vocabulary and request.logprobs is not None:
            self._logprobs = LogprobTable(vocabulary.describe)
        if vocabulary and request.prompt_logprobs is not None:
            self._prompt_logprobs = LogprobTable(vocabulary.describe)
            self._prompt_logprobs.add(request.prompt[0], None)
        self._acceptance = Acceptance()
        self._pieces: list[Piece] = []
        self._tokens: list[int] = []
        self._cached, self._prefill_s = 0, 0.0
        self._started = self._first_token = self._last_token = perf_counter()

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if not piece.is_reasoning)

    @property
    def reasoning(self) -> str | None:
        if not self._splitter.reasoned:
            return None
        return "".join(piece.text for piece in self._pieces if piece.is_reasoning)

    def take(self, update: Update) -> bool:
        """Whether the answer has ended. The engine knows nothing of stop strings."""
        if self.completion:  # The sink raised on its `End`.
            return True
        self._count(update)
        before, splitter, stop_token = len(self._tokens), self._splitter, None
        for number, token in enumerate(update.tokens, 1):
            splitter.may_stop = len(self._tokens) >= self._prepared.request.min_tokens
            self._tokens.append(token)
            if self._logprobs is not None and update.logprobs:
                self._logprobs.add(token, update.logprobs[number - 1])
                self._sink(TokenLogprobs(self._logprobs[-1]))
            # A stop token is no part of the text, even where the tokenizer would print it.
            if update.finish == "stop" and number == len(update.tokens):
                stop_token = token
            else:
                self._read(splitter.push(token))
            if splitter.stopped or self._has_its_call:
                break
        self._acceptance.count(update, len(self._tokens) - before)
        stopped = (splitter.stopped or self._has_its_call) and not update.cause
        if (update.finish or stopped) and not update.cause and not self._has_its_call:
            self._read([] if stopped else splitter.flush(stop_token))
            self._read_rest(stop_token)
            stopped = stopped or (splitter.stopped and stop_token is None)
        if finish := "stop" if stopped else update.finish:
            completion = self._complete(finish, update.error, stopped)
            try:
                self._sink(End(completion, update.cause))
            finally:  # Last, so that a reader on another thread finds all events before it.
                self.completion = completion
        return self.completion is not None

    def _count(self, update: Update) -> None:
        if read := update.cached + update.prefilled:
            self._cached += update.cached
            if (table := self._prompt_logprobs) is not None:
                for each in update.prompt_logprobs:
                    table.add(self._prepared.request.prompt[len(table)], each)
            self._prefill_s += update.seconds
            self.progress = PromptProgress(self.progress.done + read, self.progress.total)
            self._sink(self.progress)
        if update.tokens:
            self._last_token = perf_counter()
            if not self._tokens:
                self._first_token = self._last_token

    @property
    def _has_its_call(self) -> bool:
        return self._prepared.one_call and bool(self.tool_calls)

    def _read(self, pieces: list[Piece]) -> None:
        reader = self._prepared.calls
        for text, is_reasoning in pieces:
            if reader is None:
                self._give(text, is_reasoning)
            elif is_reasoning:
                self._thoughts = self._thoughts or ThoughtReader(reader)
                self._give(self._thoughts.push(text), is_reasoning)
            else:
                if self._thoughts and text.strip():
                    thoughts, self._thoughts = self._thoughts, None
                    self._give(thoughts.flush() + thoughts.release(), is_reasoning=True)
                self._give_parts(reader.read(text))

    def _read_rest(self, stop_token: int | None) -> None:
        """Calls at the end of the reasoning count, if the model then ends without an answer."""
        reader, thoughts = self._prepared.calls, self._thoughts
        if reader is None:
            return
        # A stop token or a stop string that is ordinary text may have cut a call anywhere.
        if stop_token is None:
            stop = self._splitter.stop_string or ""
            finished = bool(reader.closing) and stop.lstrip().startswith(reader.closing)
        else:
            finished = self._prepared.tokenizer.piece(stop_token) is None
        thought_of: list[Call] = []
        if thoughts:
            self._give(thoughts.flush(finished), is_reasoning=True)
            if stop_token is None:
                self._give(thoughts.release(), is_reasoning=True)
            thought_of = thoughts.calls
        rest = reader.read_rest(finished)
        if thought_of:  # As before any call, white space is dropped.
            rest = [part for part in rest if not (isinstance(part, str) and part.isspace())]
        self._give_parts([*rest, *thought_of])

    def _give_parts(self, parts: Sequence[str | Call]) -> None:
        for part in parts:
            if self._has_its_call:
                return
            if isinstance(part, str):
                self._give(part, is_reasoning=False)
            else:
                self.tool_calls.append(part)
                self._sink(ToolCall(part))

    def _give(self, text: str, is_reasoning: bool) -> None:
        if text:
            self._pieces.append(Piece(text, is_reasoning))
            self._sink(Reasoning(text) if is_reasoning else Text(text))

    def _complete(self, finish: Finish, error: str | None, stopped: bool) -> Completion:
        prepared, splitter, (done, total) = self._prepared, self._splitter, self.progress
        text, calls, constraint = self.text, self.tool_calls, prepared.constraint
        if constraint and constraint.error and finish != "error":
            finish, error = "error", constraint.error
        reason: FinishReason = "length" if finish == "context" else finish
        method, decode_s = prepared.draft_method, self._last_token - self._first_token
        return Completion(
            text=text,
            reasoning=self.reasoning,
            unanswered=splitter.reasoned and not (text.strip() or calls or stopped),
            speculation=self._acceptance.summary(method, prepared.drafts) if method else None,
            token_ids=self._tokens,
            finish_reason="tool_calls" if calls and reason == "stop" else reason,
            tool_calls=calls,
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs,
            schema_incomplete=bool(constraint and not constraint.complete)
            or (prepared.needs_call and not calls),
            stop_string=splitter.stop_string,
            context_exhausted=finish == "context",
            error=error if finish == "error" else None,
            usage=Usage(
                prompt_tokens=total, cached_tokens=self._cached, completion_tokens=len(self._tokens)
            ),
            timings=Timings(
                ttft_s=self._first_token - self._started,
                prefill_tokens_per_s=_rate(done - self._cached, self._prefill_s),
                decode_tokens_per_s=_rate(len(self._tokens) - 1, decode_s),
            ),
        )


def _splitter(prepared: Prepared) -> Splitter:
    tokenizer, stops, tags, calls = (
        prepared.tokenizer,
        prepared.stops,
        prepared.tags,
        prepared.calls,
    )
    if tags and tags.channels:
        tools = calls.schemas if calls else {}
        return ChannelSplitter(tokenizer, stops, tools, constrained=bool(prepared.constraint))
    if calls:
        return TagSplitter(tokenizer, stops, tags, calls.tags, calls.in_value)
    return TagSplitter(tokenizer, stops, tags)


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0
