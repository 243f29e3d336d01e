"""A request to OpenAI's Responses, as a chat body."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from xrun.fields import Object
from xrun.prompt.images.parts import image_part
from xrun.protocols.openai.parts import (
    custom_function,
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
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    **dict.fromkeys(("response_format", "schema"), "text.format"),
}
_NOT_STORED = ("conversation", "prompt", "background")
_WHOLE_HISTORY = "Send the whole history as input, or continue it with previous_response_id."


class Origin(NamedTuple):
    """The tool that a function stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False  # It takes free text, which the model gives as `input`.

    @property
    def function(self) -> str:
        if self.namespace in (None, "", "functions"):  # Prompts name the default one's tools bare.
            return self.name
        return f"{str(self.namespace).rstrip('_')}__{self.name}"


def read_responses(given: Object, items: list[Fields]) -> tuple[Object, dict[str, Origin]]:
    """The chat body, and the origin of each of its functions. `items` are the whole history."""
    body = Fields(given)
    for key in _NOT_STORED:
        if body.get(key):
            raise body.refusal(key, f"is not supported. {_WHOLE_HISTORY}", "unsupported")
    if not (messages := _messages(body.get("instructions", str), items)):
        raise body.refusal("input", "has no message. Give it one.")
    lists = [body, *(x for x in items if x.get("type") == "additional_tools")]
    tools = [tool for each in lists for tool in _tools(each)]
    translated = {
        "messages": messages,
        "tools": [tool for _, tool in tools] or None,
        "tool_choice": _choice(body, [origin for origin, _ in tools]),
    }
    chat = chat_body(body, translated, objects=("reasoning", "text"))
    return chat, {origin.function: origin for origin, _ in tools}


def _origin(named: Fields) -> Origin:
    return Origin(named.need("name", str), named.get("namespace", str))


def _tools(owner: Fields, namespace: str | None = None) -> Iterator[tuple[Origin, Object]]:
    """Other types are OpenAI's own, such as web_search, and the model is not shown them."""
    for tool in owner.each("tools"):
        if (kind := tool.need("type", str)) == "namespace":
            yield from _tools(tool, tool.need("name", str))
        elif kind in ("function", "custom"):
            origin = Origin(tool.need("name", str), namespace, kind == "custom")
            name, about = origin.function, tool.get("description", str)
            if origin.is_custom:
                yield origin, custom_function(name, about, tool.inner("format"))
            else:
                schema, strict = tool.get("parameters", dict), tool.get("strict", bool)
                yield origin, function_tool(name, about, schema, strict)


def _choice(body: Fields, origins: list[Origin]) -> str | Object | None:
    if (given := body.get("tool_choice", str, dict)) is None:
        return None
    if isinstance(given, str):
        return body.one_of("tool_choice", "auto", "none", "required")
    choice = body.inner("tool_choice")
    if choice.one_of("type", "function", "custom", "allowed_tools") != "allowed_tools":
        return named_choice(_origin(choice).function)
    names = {each.get("name", str) for each in choice.each("tools")} - {None}
    allowed = [named_choice(x.function) for x in origins if names & {x.name, x.namespace}]
    mode = choice.one_of("mode", "auto", "required", "none")
    if mode == "none":
        return "none"
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}


def _messages(instructions: str | None, items: list[Fields]) -> list[dict[str, Any]]:
    """The items of one answer become one message again, so that its tokens are found cached."""
    messages: list[dict[str, Any]] = []
    for message in filter(None, map(_message, items)):
        last = messages[-1] if messages else {}
        if not (last.get("role") == message["role"] == "assistant" and _continues(last, message)):
            messages.append(message)
            continue
        for key in message.keys() - {"role"}:
            if key in last:
                last[key] += message[key]
            else:
                last[key] = message[key]
    return [{"role": "system", "content": instructions}, *messages] if instructions else messages


def _continues(last: Object, message: Object) -> bool:
    """An answer is reasoning, and then text and calls in any order."""
    if "reasoning_content" in message:
        return not ("content" in last or "tool_calls" in last)
    return "tool_calls" in message or "tool_calls" in last or "content" not in last


def _message(item: Fields) -> dict[str, Any] | None:
    match kind := item.get("type", str) or "message":
        case "message":
            role = item.one_of("role", "user", "assistant", "system", "developer")
            item.need("content", str, list)
            return {"role": role, "content": list(map(_readable, item.parts("content")))}
        case "reasoning":
            parts = list(item.parts("content")) or item.each("summary")
            text = "\n\n".join(each.need("text", str) for each in parts)
            return {"role": "assistant", "reasoning_content": text} if text else None
        case "function_call" | "custom_tool_call":
            if kind == "function_call":
                arguments = item.need("arguments", str)
            else:
                arguments = {"input": item.need("input", str)}
            call = function_call(item.need("call_id", str), _origin(item).function, arguments)
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output" | "custom_tool_call_output":
            content = result_parts(item, "output", lambda part: [_part(part)])
            return {"role": "tool", "tool_call_id": item.need("call_id", str), "content": content}
        case "additional_tools" | "web_search_call" | "tool_search_call" | "tool_search_output":
            return None
        case "compaction":
            raise item.unsupported("type", _WHOLE_HISTORY)
    raise item.unsupported("type", "Send messages, reasoning, and calls with their outputs.")


def _readable(given: Fields) -> Object:
    if (part := _part(given))["type"] not in ("text", "image_url"):
        raise given.unsupported("type", "Send input_text, or input_image with an image_url.")
    return part


def _part(part: Fields) -> Object:
    match part.need("type", str):
        case "input_text" | "output_text" | "text":
            return text_part(part.need("text", str))
        case "refusal":
            return text_part(part.need("refusal", str))
        case "input_image" if part.get("image_url") or not part.get("file_id"):
            return image_part(part.need("image_url", str))
        case "input_image" | "input_file":
            return file_part(part.get("filename", str), part.get("file_data", str))
    return part.values
