"""Prompts as callers give them, checked and turned into OpenAI-style messages."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from xrun.answer.completion import Message
from xrun.errors import UsageError, warn_about_prompt
from xrun.prompt.images.parts import ContentPart, image_part, note_for, part_source

Prompt = str | Sequence[Message] | Sequence[int]

REASONING_KEYS = ("reasoning_content", "reasoning")  # vLLM's earlier name, and its present one
THOUGHT_KEYS = (*REASONING_KEYS, "thinking")  # The last is transformers' name for gpt-oss.
_ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_BESIDE_CONTENT = {"role", "name", "refusal", *THOUGHT_KEYS}
_ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "an image"),
    **dict.fromkeys(("file", "input_file", "document"), "a file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "a video"),
}
_LONGEST_NAME = 100
_EXAMPLE = '{"role": "user", "content": "Hello"}'
_PARTS = '{"type": "text", "text": "Hi"} or {"type": "image_url", "image_url": {"url": "a.png"}}'
_CALL = '[{"type": "function", "function": {"name": "add", "arguments": "{}"}}]'


def to_messages(prompt: Prompt, system: str | None = None) -> list[Message]:
    """A string becomes one user message. `system` replaces a system message at the start."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or not prompt:
        raise UsageError(
            f"A prompt is a string, a list of token ids, or a list of messages such as {_EXAMPLE}."
        )
    warnings: set[str] = set()
    messages = [_checked(message, number, warnings) for number, message in enumerate(prompt, 1)]
    for warning in sorted(warnings):
        warn_about_prompt(warning)
    if system is None:
        return messages
    turns = messages[1:] if messages[0]["role"] == "system" else messages
    return [{"role": "system", "content": system}, *turns]


def join_prompt(text: str, question: str, raw: bool) -> str:
    """A pipe's or a file's text, and then the question about it."""
    # `echo hi | xrun chat` asks what `xrun chat hi` asks. In raw text the last newline matters.
    if question or not raw:
        text = text.rstrip("\n")
    return "\n\n".join(filter(None, (text, question)))


def for_template(message: Message) -> Message:
    """Templates want text as content, arguments as a mapping, and no empty list of calls.

    They read past reasoning under either name.
    """
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = message.get("content") or ""
    thoughts = [plain.pop(key) for key in THOUGHT_KEYS if isinstance(plain.get(key), str)]
    if thoughts:
        plain |= dict.fromkeys(REASONING_KEYS, next(filter(None, thoughts), ""))
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = list(map(_for_template, calls))
    return plain


def _for_template(call: Message) -> Message:
    function = {**call["function"], "arguments": _arguments(call)}
    return {**call, "type": call.get("type") or "function", "function": function}


def _arguments(call: object) -> Mapping[str, Any] | None:
    """None if the call is malformed."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        return None
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = {} if arguments.strip() in ("", "null") else json.loads(arguments)
        except (ValueError, RecursionError):
            return None
    return arguments if isinstance(arguments, Mapping) else None


def _checked(message: object, number: int, warnings: set[str]) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise UsageError(f"Message {number} has no role. Write it like {_EXAMPLE}.")
    if message["role"] not in _ROLES:  # Some templates would skip the message without a word.
        raise UsageError(
            f"Message {number} has the role {message['role']!r}. Use one of: {', '.join(_ROLES)}."
        )
    message, content = {**message, "role": _ROLES[message["role"]]}, message.get("content")
    calls = message.get("tool_calls") or ()
    if not isinstance(calls, list | tuple) or any(_arguments(call) is None for call in calls):
        raise UsageError(
            f"Each tool call of message {number} needs a name, and a JSON object as "
            f"arguments.\nWrite them like {_CALL}."
        )
    if any(message.get(key) and not isinstance(message[key], str) for key in THOUGHT_KEYS):
        warnings.add("Past reasoning that is not a string may not reach the model.")
    if content is None and not calls:
        content = _in_place_of_content(message, number)
    elif content is None:
        content = ""
    if isinstance(content, list):
        if message["role"] == "tool":
            content = [_in_result(part, warnings) for part in content]
        content = joined_texts([_checked_part(part, number) for part in content])
    elif not isinstance(content, str):
        raise UsageError(f"The content of message {number} is not text. Write it like {_EXAMPLE}.")
    return {**message, "content": content}


def _in_place_of_content(message: Message, number: int) -> object:
    """What a message without content or calls says. None if that is under some other key."""
    if message.get("function_call"):
        raise UsageError(
            f"Message {number} has a function_call, which no chat template shows.\n"
            f"Give it as tool_calls, like {_CALL}."
        )
    others = {key for key, value in message.items() if value} - _BESIDE_CONTENT
    # Only an answer may lack the key. Elsewhere that is more likely a misspelling.
    if "content" in message or (message["role"] == "assistant" and not others):
        return message.get("refusal") or ""
    return None


def joined_texts(content: Sequence[ContentPart]) -> str | list[ContentPart]:
    """Texts that touch are joined here. A template could make a control token of two halves."""
    parts: list[ContentPart] = []
    for is_text, run in groupby(content, lambda part: "text" in part):
        if is_text:
            parts.append({"type": "text", "text": "\n".join(part["text"] for part in run)})
        else:
            parts += run
    if all("text" in part for part in parts):
        return parts[0]["text"] if parts else ""
    return parts


def _in_result(part: object, warnings: set[str]) -> object:
    """A tool may return anything, and its result stays in the history, so nothing is refused."""
    match part:
        case {"text": str()}:
            return part
        case _ if part_source(part) is not None:
            return part
        case {"type": "file", "file": {"filename": str(name)}} if name:
            what = f"the file {name[:_LONGEST_NAME]!r}"
        case {"type": str(kind)}:
            what = _ATTACHMENTS.get(kind, f"content of the type {kind[:_LONGEST_NAME]!r}")
        case str():
            return {"text": part}
        case _:  # LangChain passes on the list that a tool returns.
            return {"text": json.dumps(part, ensure_ascii=False, skipkeys=True, default=repr)}
    warnings.add("The model gets a note for a part of a tool's result that it cannot read.")
    return note_for(what)


def _checked_part(part: object, number: int) -> ContentPart:
    if (source := part_source(part)) is not None:
        return image_part(source)
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return {"text": part["text"]}
    raise UsageError(
        f"A part of message {number} is not text or an image.\nWrite it like {_PARTS}."
    )
