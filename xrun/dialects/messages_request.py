"""A request to Anthropic's Messages, as a chat body."""

import re
from collections.abc import Iterator
from typing import Any

from xrun.dialects.reading import (
    Fields,
    function_call,
    function_tool,
    named_choice,
    schema_format,
    shared_fields,
    text_part,
)
from xrun.fields import Object
from xrun.images.parts import image_part

# What this dialect calls a chat body's fields.
FIELD_NAMES = {
    "stop": "stop_sequences",
    "thinking_budget": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
    **dict.fromkeys(("response_format", "schema"), "output_config.format"),
}
# Claude Code's first line, which may change with each request and so would defeat the cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_messages(given: Object) -> Object:
    body = Fields(given)
    body.need("messages", list)
    lines = (_ATTRIBUTION.sub("", each.need("text", str)) for each in body.parts("system"))
    system = list(map(text_part, filter(None, lines)))
    turns = [message for each in body.each("messages") for message in _messages(each)]
    if not turns:
        raise body.refusal("messages", "is empty. Give it a message of the user.")
    output = body.inner("output_config")
    form = output.inner("format") if output.get("format") else body.inner("output_format")
    return {
        **shared_fields(body),
        "messages": [{"role": "system", "content": system}, *turns] if system else turns,
        "max_tokens": body.get("max_tokens"),
        "stop": body.get("stop_sequences", list),
        "reasoning_effort": output.get("effort", str),
        "response_format": schema_format(form) if form.values else None,
        "tools": list(_tools(body)) or None,
        **_choice(body.inner("tool_choice")),
        **_thinking(body.inner("thinking")),
    }


def refuse_prefill(chat: Object) -> None:
    """A template would close the message, and the model would begin another."""
    if chat["messages"][-1]["role"] == "assistant":
        problem = (
            "ends with the assistant's, and a prefill is not supported. End with the user's, and "
            "use output_config.format to get JSON."
        )
        raise Fields({}).refusal("messages", problem, "unsupported")


def _tools(body: Fields) -> Iterator[Object]:
    """Those of other types have no schema, since only Anthropic's models and servers know them."""
    for tool in body.each("tools"):
        if tool.get("type", str) in (None, "custom"):
            name, about = tool.need("name", str), tool.get("description", str)
            schema = tool.need("input_schema", dict)
            yield function_tool(name, about, schema, tool.get("strict", bool))


def _choice(choice: Fields) -> Object:
    if not choice.values:
        return {}
    chosen: str | Object = choice.one_of("type", "auto", "any", "tool", "none")
    if chosen == "tool":
        chosen = named_choice(choice.need("name", str))
    return {
        "tool_choice": "required" if chosen == "any" else chosen,
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use", bool) else None,
    }


def _thinking(thinking: Fields) -> Object:
    """`adaptive`, and any newer type, leaves it to the model and the server's options."""
    match thinking.values and thinking.need("type", str):
        case "enabled":
            return {"think": True, "thinking_budget": thinking.get("budget_tokens")}
        case "disabled":
            return {"think": False}
    return {}


def _messages(message: Fields) -> Iterator[Object]:
    role = message.one_of("role", "user", "assistant", "system")
    message.need("content", str, list)
    blocks = list(message.parts("content"))
    if role == "assistant":
        yield _answer(blocks)
        return
    yield from (_result(each) for each in blocks if each.get("type") == "tool_result")
    parts = [_part(each) for each in blocks if each.get("type") != "tool_result"]
    if parts or not blocks:
        yield {"role": role, "content": parts}


def _answer(blocks: list[Fields]) -> Object:
    """The message that the blocks were made from, so that its tokens are found cached."""
    texts, thoughts, calls = [], [], []
    for block in blocks:
        match kind := block.need("type", str):
            case "text":
                texts.append(block.need("text", str))
            case "thinking":
                thoughts.append(block.need("thinking", str))
            case "tool_use":
                key, name = block.need("id", str), block.need("name", str)
                calls.append(function_call(key, name, block.need("input", dict)))
            case _ if not kind.endswith(("redacted_thinking", "_tool_use", "_tool_result")):
                raise block.unsupported("type", "Send text, thinking or tool_use.")
    message: dict[str, Any] = {"role": "assistant", "content": "".join(texts), "tool_calls": calls}
    return message | ({"reasoning_content": "".join(thoughts)} if any(thoughts) else {})


def _result(block: Fields) -> Object:
    # No template has a place for the flag.
    parts = [text_part("Error:")] if block.get("is_error", bool) else []
    parts += map(_part, block.parts("content"))
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": parts}


def _part(block: Fields) -> Object:
    match block.need("type", str):
        case "text":
            return text_part(block.need("text", str))
        case "tool_reference":  # What a search for tools found. The model is shown them all.
            return text_part(block.need("tool_name", str))
        case "image":
            source = block.inner("source")
            if source.one_of("type", "base64", "url") == "url":
                return image_part(source.need("url", str))
            kind, data = source.need("media_type", str), source.need("data", str)
            return image_part(f"data:{kind};base64,{data}")
    raise block.unsupported("type", "Send its content as text or as images.")
