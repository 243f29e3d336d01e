"""A choice's events as the chunks of a stream. Nothing goes out before the first token."""

from typing import Any

from xrun.answer.events import End, Event, Reasoning, Text, TokenLogprobs, ToolCall
from xrun.protocols.openai.message import reply_call, reply_reasoning
from xrun.protocols.openai.request import ChatRequest
from xrun.protocols.openai.response import logprob_columns


class ChatChunks:
    def __init__(self, request: ChatRequest) -> None:
        self._request = request
        self._entries: list[dict[str, Any]] = []  # of tokens whose text is still held back
        self._opening, self._calls = {"role": "assistant"}, 0

    def take(self, event: Event) -> dict[str, Any] | None:
        delta: dict[str, Any] = {}
        ending: dict[str, Any] = {"finish_reason": None}
        match event:
            case Reasoning(text):
                delta = reply_reasoning(self._request, text)  # An empty one is a sign of life.
            case Text(text):
                delta = {"content": text}
            case ToolCall(call):
                delta = {"tool_calls": [{"index": self._calls, **reply_call(self._request, call)}]}
                self._calls += 1
            case End(completion):
                delta = {"content": ""} if self._opening else {}
                ending = {"finish_reason": completion.finish_reason}
                if scored := completion.entries("prompt_logprobs"):
                    ending["prompt_logprobs"] = scored  # The server writes it in pieces.
            case _:
                self._entries += [event.entry] if isinstance(event, TokenLogprobs) else []
                return None
        delta, self._opening = self._opening | delta, {}
        entries, self._entries = self._entries, []
        return {"delta": delta, "logprobs": {"content": entries} if entries else None, **ending}


class TextChunks:
    def __init__(self, request: ChatRequest, echo: str | None) -> None:
        self._entries: list[dict[str, Any]] = []
        self._text, self._offset = echo or "", 0
        # The prompt's log-probabilities come with the end, and must go before the answer's.
        self._scores_echo = echo is not None and request.settings.logprobs is not None

    def take(self, event: Event) -> dict[str, Any] | None:
        if isinstance(event, TokenLogprobs):
            self._entries.append(event.entry)
        elif isinstance(event, Text):
            self._text += event.text
            return None if self._scores_echo else self._chunk(None)
        elif isinstance(event, End):
            if self._scores_echo:
                self._entries[:0] = event.completion.entries("prompt_logprobs") or []
            return self._chunk(event.completion.finish_reason)
        return None

    def _chunk(self, finish_reason: str | None) -> dict[str, Any]:
        text, entries, self._text, self._entries = self._text, self._entries, "", []
        logprobs = logprob_columns(entries, self._offset) if entries else None
        self._offset += sum(len(each["token"]) for each in entries)
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}
