"""Validates a caller's prompt, and normalizes it into OpenAI-style messages."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from xrun.answer.completion import Message
from xrun.errors import UsageError, warn_about_prompt
from xrun.prompt.images.parts import ContentPart, image_part, note_for, part_source

Prompt = str | Sequence[Message] | Sequence[int]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "reasoning")  # vLLM's earlier name, and its present one
ALL_REASONING_KEYS = (*REASONING_KEYS, "thinking")  # with the name in gpt-oss's template
_ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_BESIDE_CONTENT = {"role", "name", "refusal", *ALL_REASONING_KEYS}
_ATTACHMENTS = {
    **dict.fromkeys(("image", "image_url", "input_image"), "an image"),
    **dict.fromkeys(("file", "input_file", "document"), "a file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "a video"),
}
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
    """Join the text of a pipe or file, and the question about it."""
    # `echo hi | xrun chat` asks what `xrun chat hi` asks. In raw text the last newline matters.
    if question or not raw:
        text = text.rstrip("\n")
    return "\n\n".join(filter(None, (text, question)))


def for_template(message: Message) -> Message:
    """Templates expect no nulls, no empty `tool_calls`, and arguments as a mapping.

    Past reasoning is given under both of vLLM's names, since a template may read either.
    """
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = message.get("content") or ""
    given = [plain.pop(key) for key in ALL_REASONING_KEYS if isinstance(plain.get(key), str)]
    if given:
        plain |= dict.fromkeys(REASONING_KEYS, next(filter(None, given), ""))
    for call in plain.pop("tool_calls", ()) or ():
        function = {**call["function"], "arguments": _arguments(call)}
        call = {**call, "type": call.get("type") or "function", "function": function}
        plain.setdefault("tool_calls", []).append(call)
    return plain


def _arguments(call: object) -> Mapping[str, Any] | None:
    """A tool call's arguments as a mapping, or None if the call is malformed."""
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
    if message["role"] not in _ROLES:  # Some templates would silently skip the message.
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
    if any(message.get(key) and not isinstance(message[key], str) for key in ALL_REASONING_KEYS):
        warnings.add("Past reasoning that is not a string may not reach the model.")
    if content is None:
        content = "" if calls else _in_place_of_content(message, number)
    if isinstance(content, list):
        if message["role"] == "tool":
            content = [_in_result(part, warnings) for part in content]
        content = joined_texts([_checked_part(part, number) for part in content])
    elif not isinstance(content, str):
        raise UsageError(f"The content of message {number} is not text. Write it like {_EXAMPLE}.")
    return {**message, "content": content}


def _in_place_of_content(message: Message, number: int) -> object:
    """The text of a message with no content or calls. None if a key seems to be misspelled."""
    if message.get("function_call"):
        raise UsageError(
            f"Message {number} has a function_call, which no chat template shows.\n"
            f"Give it as tool_calls, like {_CALL}."
        )
    others = {key for key, value in message.items() if value} - _BESIDE_CONTENT
    # Only an assistant message may omit `content`, and only if it has no unknown key.
    if "content" in message or (message["role"] == "assistant" and not others):
        return message.get("refusal") or ""
    return None


def joined_texts(content: Sequence[ContentPart]) -> str | list[ContentPart]:
    """Join adjacent text parts, which a template could otherwise splice into a control token."""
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
    """Turn any part of a tool result into text or an image. An agent would resend a refused one."""
    match part:
        case {"text": str()}:
            return part
        case _ if part_source(part) is not None:
            return part
        case {"type": "file", "file": {"filename": str(name)}} if name:
            what = f"the file {name[:100]!r}"
        case {"type": str(kind)}:
            what = _ATTACHMENTS.get(kind, f"content of the type {kind[:100]!r}")
        case str():
            return {"text": part}
        case _:  # LangChain passes on the list that a tool returns.
            return {"text": json.dumps(part, ensure_ascii=False, skipkeys=True, default=repr)}
    warnings.add("The model gets a note for a part of a tool's result that it cannot read.")
    return note_for(what)


def _checked_part(part: object, number: int) -> ContentPart:
    source = part_source(part)
    if source is not None:
        return image_part(source)
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return {"text": part["text"]}
    raise UsageError(
        f"A part of message {number} is not text or an image.\nWrite it like {_PARTS}."
    )
