"""The tools that a model is offered, and the form in which its template has it call them."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

from xrun.errors import UsageError

Tool = Mapping[str, Any]
CallFormat = Literal["qwen3_coder", "hermes", "llama3_json", "mistral", "mistral_args", "granite"]

# vLLM's names for its parsers.
PARSERS: dict[str, CallFormat] = {
    "qwen3_coder": "qwen3_coder",
    "qwen3_xml": "qwen3_coder",
    "hermes": "hermes",
    "llama3_json": "llama3_json",
}
_EXAMPLE = '{"type": "function", "function": {"name": "add", "parameters": {...}}}'
_refusal = partial(UsageError, param="tools", code="invalid_value")


def check_tools(tools: Sequence[Tool]) -> None:
    names = set()
    for number, tool in enumerate(tools, 1):
        function = tool.get("function")
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise _refusal(f"Tool {number} is not a function. Write it like {_EXAMPLE}.")
        name, parameters = function.get("name"), function.get("parameters") or {}
        if not (isinstance(name, str) and re.fullmatch(r'[^\s<>"\\]+', name)):
            raise _refusal(f"Tool {number} needs a name without spaces, quotes or < and >.")
        if name in names:
            raise _refusal(f"Two tools are named {name!r}. Rename one.")
        names.add(name)
        properties = isinstance(parameters, Mapping) and parameters.get("properties", {})
        if not isinstance(properties, Mapping):
            raise _refusal(f"The parameters of {name!r} must be the JSON Schema of an object.")
    try:
        json.dumps(tools, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise _refusal(f"The tools are not plain JSON: {error}.") from error


def with_parameters(tools: Sequence[Tool]) -> list[Tool]:
    """OpenAI lets a function leave out its parameters, and some templates do not."""
    none = {"parameters": {"type": "object", "properties": {}}}
    return [
        tool
        if tool["function"].get("parameters")
        else {**tool, "function": {**tool["function"], **none}}
        for tool in tools
    ]


def choose_form(template: str, parser: str | None, model: str) -> CallFormat:
    if not re.search(r"\btools\b", template):
        raise UsageError(
            f"The chat template of {model} has no place for tools, so it would never see them.\n"
            "Choose a model that calls tools, such as a Qwen or Llama 3.1, or leave them out."
        )
    if parser is not None:
        return PARSERS[parser.lower().replace("-", "_")]
    if "<tool_call>" in template and "<parameter=" in template:
        return "qwen3_coder"
    if "<tool_call>" in template and re.search(r'"arguments\\?":', template):
        return "hermes"
    if "ipython" in template and re.search(r'"parameters\\?":', template):
        return "llama3_json"
    if "[TOOL_CALLS]" in template:
        return "mistral_args" if "[ARGS]" in template else "mistral"
    if "<|tool_call|>" in template:
        return "granite"
    raise UsageError(
        f"The chat template of {model} writes tool calls in a form that xrun does not know.\n"
        f"If one fits, name it with --tool-call-parser: {', '.join(PARSERS)}."
    )


def write_calls(form: CallFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    """What the model itself writes for these calls, each a `name` with a mapping of `arguments`."""
    dumps = partial(json.dumps, ensure_ascii=False)
    key = "parameters" if form == "llama3_json" else "arguments"
    objects = [dumps({"name": call["name"], key: call["arguments"]}) for call in calls]
    if form == "llama3_json":
        return "; ".join(objects)
    if form in ("mistral", "granite"):
        return f"{'[TOOL_CALLS]' if form == 'mistral' else '<|tool_call|>'}[{', '.join(objects)}]"
    if form == "mistral_args":
        return "".join(f"[TOOL_CALLS]{c['name']}[ARGS]{dumps(c['arguments'])}" for c in calls)
    if form == "qwen3_coder":
        objects = [
            f"<function={call['name']}>\n"
            + "".join(
                f"<parameter={name}>\n{value if isinstance(value, str) else dumps(value)}\n"
                "</parameter>\n"
                for name, value in call["arguments"].items()
            )
            + "</function>"
            for call in calls
        ]
    return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
