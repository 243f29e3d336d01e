"""A request to Anthropic's Messages, as a chat body."""

import re
from collections.abc import Iterator
from typing import Any

from xrun.fields import Object
from xrun.prompt.images.parts import image_part
from xrun.protocols.openai.parts import (
    document_part,
    file_part,
    function_call,
    function_tool,
    named_choice,
    text_part,
)
from xrun.protocols.reading import Fields
from xrun.protocols.shared import chat_body, result_parts

# What this dialect calls a chat body's fields.
FIELD_NAMES = {
    "stop": "stop_sequences",
    "thinking_budget": "thinking.budget_tokens",
    "reasoning_effort": "output_config.effort",
    **dict.fromkeys(("response_format", "schema"), "output_config.format"),
}
# Claude Code's first line, which may change with each request and so would defeat the cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def read_messages(given: Object, takes_images: bool) -> Object:
    body = Fields(given)
    body.need("messages", list)
    if body.inner("thread").get("previous_message_id"):
        raise body.refusal("thread", "is not supported. Send the whole history.", "unsupported")
    lines = (_ATTRIBUTION.sub("", each.need("text", str)) for each in body.parts("system"))
    system = list(map(text_part, filter(None, lines)))
    turns = [x for each in body.each("messages") for x in _messages(each, takes_images)]
    if not turns:
        raise body.refusal("messages", "is empty. Give it a message of the user.")
    translated = {
        "system": None,
        "messages": [{"role": "system", "content": system}, *turns] if system else turns,
        "tools": list(_tools(body)) or None,
        "tool_choice": None,
        **_choice(body.inner("tool_choice")),
    }
    return chat_body(body, translated, objects=("thinking", "output_config", "output_format"))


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
    serial = {"parallel_tool_calls": False} if choice.get("disable_parallel_tool_use", bool) else {}
    return {"tool_choice": "required" if chosen == "any" else chosen, **serial}


def _messages(message: Fields, takes_images: bool) -> Iterator[Object]:
    role = message.one_of("role", "user", "assistant", "system")
    message.need("content", str, list)
    blocks = list(message.parts("content"))
    if role == "assistant":
        yield _answer(blocks)
        return
    results = [_result(each) for each in blocks if each.get("type") == "tool_result"]
    readable = ("text", "image_url") if takes_images else ("text",)
    parts = []
    for block in (each for each in blocks if each.get("type") != "tool_result"):
        for part in _parts(block):
            if results and part["type"] not in readable:
                # Claude Code puts a PDF that its tool has read beside the result, and not in it.
                results[-1]["content"].append(part)
            elif part["type"] in ("text", "image_url"):
                parts.append(part)
            else:
                raise block.unsupported("type", "Send its content as text or as images.")
    yield from results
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
    flag = [text_part("Error:")] if block.get("is_error", bool) else []
    parts = [*flag, *result_parts(block, "content", _parts)]
    return {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": parts}


def _parts(block: Fields) -> list[Object]:
    match block.need("type", str):
        case "text":
            return [text_part(block.need("text", str))]
        case "tool_reference":  # What a search for tools found. The model is shown them all.
            return [text_part(block.need("tool_name", str))]
        case "search_result":
            heading = document_part(block.get("title", str), block.need("source", str))
            return [heading, *(text_part(x.need("text", str)) for x in block.parts("content"))]
        case "image":
            return [_image(block)]
        case "document":
            return _document(block)
    return [block.values]


def _image(block: Fields) -> Object:
    url = _url(block.inner("source"))
    return file_part(None, None) if url is None else image_part(url)


def _document(block: Fields) -> list[Object]:
    title, source = block.get("title", str), block.inner("source")
    notes = list(map(text_part, filter(None, [block.get("context", str)])))
    match source.get("type", str):
        case "text":
            return [*notes, document_part(title, source.need("data", str))]
        case "content":
            parts = (
                _image(x) if x.get("type") == "image" else text_part(x.need("text", str))
                for x in source.parts("content")
            )
            return [*notes, *([text_part(title)] if title else []), *parts]
    return [*notes, file_part(title, _url(source))]


def _url(source: Fields) -> str | None:
    """None for a file that Anthropic stores."""
    match source.one_of("type", "base64", "url", "file"):
        case "base64":
            return f"data:{source.need('media_type', str)};base64,{source.need('data', str)}"
        case "url":
            return str(source.need("url", str))
    return None
