"""What a request's sink is told, in the order in which it happens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from xrun.answer.calls import Call
from xrun.answer.completion import Completion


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
    entry: dict[str, Any]  # of OpenAI's `logprobs.content`


class End(NamedTuple):
    completion: Completion
    cause: BaseException | None  # what failed, if that was not the request's own doing


Event = PromptProgress | Reasoning | Text | ToolCall | TokenLogprobs | End
Sink = Callable[[Event], object]
