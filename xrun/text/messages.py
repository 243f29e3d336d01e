"""Prompts as callers give them, checked and turned into OpenAI-style messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from xrun.errors import UsageError

Message = Mapping[str, Any]
Prompt = str | Sequence[Message]

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def to_messages(prompt: Prompt, system: str | None = None) -> list[Message]:
    """A string becomes one user message. `system` replaces a system message at the start."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt:
        raise UsageError(f"A prompt is a string, or a list of messages such as {_EXAMPLE}.")
    messages = [_checked(message, number) for number, message in enumerate(prompt, 1)]
    if system is None:
        return messages
    turns = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": system}, *turns]


def assistant_message(
    text: str, reasoning: str | None, tool_calls: Sequence[Mapping[str, Any]] = ()
) -> Message:
    """Templates take past reasoning from `reasoning_content`, and decide whether to keep it."""
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if tool_calls:
        message |= {"content": text or None, "tool_calls": list(tool_calls)}
    return message if reasoning is None else message | {"reasoning_content": reasoning}


def _checked(message: object, number: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"Message {number} has no role. Write it like {_EXAMPLE}.")
    content = message.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UsageError(f"The content of message {number} is not text. Write it like {_EXAMPLE}.")
    return {**message, "content": content}


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
