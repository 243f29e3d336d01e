"""The streaming events of one request, which are passed in order to a callback (its `Sink`)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xrun.answer.completion import Call, Completion


class PromptProgress(NamedTuple):
    done: int
    total: int


class Reasoning(NamedTuple):
    text: str


class Text(NamedTuple):
    text: str


class ToolCall(NamedTuple):
    call: Call


class TokenLogprobs(NamedTuple):
    entry: dict[str, Any]  # one entry of OpenAI's `logprobs.content`


class End(NamedTuple):
    completion: Completion
    cause: BaseException | None  # the exception, if an engine fault failed the request


Event = PromptProgress | Reasoning | Text | ToolCall | TokenLogprobs | End
Sink = Callable[[Event], object]
