"""A finished answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from xrun.answer.acceptance import DraftStats
from xrun.answer.calls import Call

Message = Mapping[str, Any]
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


def assistant_message(
    text: str, reasoning: str | None, tool_calls: Sequence[Mapping[str, Any]] = ()
) -> Message:
    """Templates take past reasoning from `reasoning_content`, and decide whether to keep it."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if tool_calls:
        message |= {"content": text or None, "tool_calls": list(tool_calls)}
    return message if reasoning is None else message | {"reasoning_content": reasoning}
