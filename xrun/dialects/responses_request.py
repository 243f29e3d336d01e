"""A request to OpenAI's Responses, as a chat body."""

from collections.abc import Iterator
from typing import Any, NamedTuple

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
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    **dict.fromkeys(("response_format", "schema"), "text.format"),
}
_STORED = ("previous_response_id", "conversation", "prompt", "background")
_WHOLE_HISTORY = "This server stores nothing. Send the whole history as input, with store false."
_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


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


def read_responses(given: Object) -> tuple[Object, dict[str, Origin]]:
    """The chat body, and the origin of each of its functions."""
    body = Fields(given)
    for key in _STORED:
        if body.get(key):
            raise body.refusal(key, f"is not supported. {_WHOLE_HISTORY}", "unsupported")
    if isinstance(text := body.need("input", str, list), str):
        items = [Fields({"role": "user", "content": text})]
    else:
        items = list(body.each("input"))
    if not (messages := _messages(body.get("instructions", str), items)):
        raise body.refusal("input", "has no message. Give it one.")
    lists = [body, *(x for x in items if x.get("type") == "additional_tools")]
    tools = [tool for each in lists for tool in _tools(each)]
    chat = shared_fields(body) | {
        "messages": messages,
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": body.inner("reasoning").get("effort", str),
        "response_format": _format(body.inner("text").inner("format")),
        "tools": [tool for _, tool in tools] or None,
        "parallel_tool_calls": body.get("parallel_tool_calls", bool),
    }
    return chat | _choice(body, tools), {origin.function: origin for origin, _ in tools}


def _origin(named: Fields) -> Origin:
    return Origin(named.need("name", str), named.get("namespace", str))


def _tools(owner: Fields, namespace: str | None = None) -> Iterator[tuple[Origin, Object]]:
    """Other types are OpenAI's own, such as web_search, and the model is not shown them."""
    for tool in owner.each("tools"):
        if (kind := tool.need("type", str)) == "namespace":
            yield from _tools(tool, tool.need("name", str))
        elif kind in ("function", "custom"):
            origin = Origin(tool.need("name", str), namespace, kind == "custom")
            about, schema = tool.get("description", str), tool.get("parameters", dict)
            if origin.is_custom:
                grammar = tool.inner("format").get("definition", str)
                rule = grammar and f"It follows this grammar:\n{grammar}"
                notes = about, "Give the whole text as the string `input`.", rule
                about, schema = "\n".join(filter(None, notes)), _INPUT
            yield origin, function_tool(origin.function, about, schema, tool.get("strict", bool))


def _choice(body: Fields, tools: list[tuple[Origin, Object]]) -> dict[str, Any]:
    if (given := body.get("tool_choice", str, dict)) is None:
        return {}
    if isinstance(given, str):
        return {"tool_choice": body.one_of("tool_choice", "auto", "none", "required")}
    choice = body.inner("tool_choice")
    if choice.one_of("type", "function", "custom", "allowed_tools") != "allowed_tools":
        return {"tool_choice": named_choice(_origin(choice).function)}
    names = {each.get("name", str) for each in choice.each("tools")}
    return {
        "tool_choice": choice.one_of("mode", "auto", "required"),
        "tools": [
            tool for origin, tool in tools if names & {origin.name, origin.namespace} - {None}
        ],
    }


def _format(form: Fields) -> Object | None:
    if not form.values:
        return None
    kind = form.one_of("type", "text", "json_object", "json_schema")
    return schema_format(form) if kind == "json_schema" else {"type": kind}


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
            return {"role": role, "content": list(map(_part, item.parts("content")))}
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
            content = list(map(_part, item.parts("output")))
            return {"role": "tool", "tool_call_id": item.need("call_id", str), "content": content}
        case "additional_tools" | "web_search_call" | "tool_search_call" | "tool_search_output":
            return None
        case "item_reference" | "compaction":
            raise item.unsupported("type", _WHOLE_HISTORY)
    raise item.unsupported("type", "Send messages, reasoning, and calls with their outputs.")


def _part(part: Fields) -> Object:
    match part.need("type", str):
        case "input_text" | "output_text" | "text":
            return text_part(part.need("text", str))
        case "refusal":
            return text_part(part.need("refusal", str))
        case "input_image":
            return image_part(part.need("image_url", str))
    raise part.unsupported("type", "Send input_text or input_image.")
