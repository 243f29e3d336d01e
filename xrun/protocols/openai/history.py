"""Chat's messages and custom tools, reduced to the functions and parts that a template reads."""

from collections.abc import Sequence
from typing import Any

from xrun.protocols.openai.parts import (
    custom_function,
    file_part,
    function_call,
    named_choice,
    text_part,
)
from xrun.protocols.reading import Fields

# DeepSeek's and Qwen's marks for a message that the model should continue, and Ollama's images.
_UNSUPPORTED = {
    **dict.fromkeys(("prefix", "partial"), "A message cannot be continued. End with the user's."),
    "images": "Give each as an image_url part of the content.",
}


def plain_messages(messages: Sequence[Any]) -> list[Any]:
    """What is malformed passes, since every prompt's messages are checked later."""
    return [
        _message(Fields(each, f"messages[{at}]")) if isinstance(each, dict) else each
        for at, each in enumerate(messages)
    ]


def plain_tools(tools: Sequence[Any]) -> tuple[list[Any], frozenset[str]]:
    """The tools as functions, and the names of those that were custom."""
    plain, names = list(tools), set()
    for at, tool in enumerate(tools):
        if _is_custom(tool):
            custom = Fields(tool, f"tools[{at}]").inner("custom")
            name, grammar = custom.need("name", str), custom.inner("format").inner("grammar")
            plain[at] = custom_function(name, custom.get("description", str), grammar)
            names.add(name)
    return plain, frozenset(names)


def plain_choice(choice: object) -> object:
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(tools), **rest}}:
            allowed = {**rest, "tools": list(map(_as_function, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _as_function(choice)


def _as_function(named: object) -> object:
    match named:
        case {"type": "custom", "custom": {"name": str(name)}}:
            return named_choice(name)
    return named


def _is_custom(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") == "custom"


def _message(message: Fields) -> dict[str, Any]:
    for key, fix in _UNSUPPORTED.items():
        if message.get(key):
            raise message.refusal(key, f"is not supported. {fix}", "unsupported")
    plain = dict(message.values)
    if isinstance(content := message.get("content"), list):
        plain["content"] = list(map(_part, content))
    calls = message.get("tool_calls")
    if isinstance(calls, list) and any(map(_is_custom, calls)):
        plain["tool_calls"] = list(map(_call, message.each("tool_calls")))
    return plain


def _call(call: Fields) -> object:
    if not _is_custom(call.values):
        return call.values
    custom = call.inner("custom")
    arguments = {"input": custom.need("input", str)}
    return function_call(call.get("id", str), custom.need("name", str), arguments)


def _part(part: object) -> object:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "file", "file": {"file_data": str(url), **rest}}:
            name = rest.get("filename")
            return file_part(name if isinstance(name, str) else None, url)
    return part
