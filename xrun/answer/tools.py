"""The tools that a model is offered, and the form in which its template has it call them."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from xrun.answer.tool_parsers.base import ToolParser, Written
from xrun.answer.tool_parsers.gemma4 import Gemma4
from xrun.answer.tool_parsers.granite import Granite
from xrun.answer.tool_parsers.harmony import Harmony
from xrun.answer.tool_parsers.hermes import Hermes
from xrun.answer.tool_parsers.llama3_json import Llama3Json
from xrun.answer.tool_parsers.mistral import Mistral, MistralArgs
from xrun.answer.tool_parsers.qwen3_coder import Qwen3Coder
from xrun.errors import UsageError

Tool = Mapping[str, Any]
CallFormat = str  # a key of FORMS

# A template has the first that fits it.
FORMS: dict[CallFormat, ToolParser] = {
    "qwen3_coder": Qwen3Coder(),
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "mistral_args": MistralArgs(),
    "mistral": Mistral(),
    "granite": Granite(),
    "gemma4": Gemma4(),
    "harmony": Harmony(),
}
# vLLM's names for its parsers. Where one reads several forms, the last is the default.
PARSERS: dict[str, tuple[CallFormat, ...]] = {
    "qwen3_coder": ("qwen3_coder",),
    "qwen3_xml": ("qwen3_coder",),
    "hermes": ("hermes",),
    "llama3_json": ("llama3_json",),
    "mistral": ("mistral_args", "mistral"),
    "granite": ("granite",),
    "gemma4": ("gemma4",),
    "openai": ("harmony",),
}
_EXAMPLE = '{"type": "function", "function": {"name": "add", "parameters": {...}}}'
_NAMED = '{"type": "function", "function": {"name": "add"}}'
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
    named = PARSERS[parser.lower().replace("-", "_")] if parser else ()
    if fitting := [form for form in named or FORMS if FORMS[form].fits(template)]:
        return fitting[0]
    if named:
        return named[-1]
    raise UsageError(
        f"The chat template of {model} writes tool calls in a form that xrun does not know.\n"
        f"If one fits, name it with --tool-call-parser: {', '.join(PARSERS)}."
    )


def write_calls(form: CallFormat, calls: Sequence[Written]) -> str:
    """What the model itself writes for these calls, each a `name` with a mapping of `arguments`."""
    return FORMS[form].write(calls)


class ToolChoice(NamedTuple):
    mode: str  # auto, none or required
    names: tuple[str, ...] | None = None  # the functions that may be called; None for all
    one_call: bool = False


def read_choice(choice: str | Mapping[str, Any]) -> ToolChoice:
    match choice:
        case str() if choice.lower() in ("auto", "none", "required"):
            return ToolChoice(choice.lower())
        case {"type": "allowed_tools", "allowed_tools": {**allowed}} | {
            "type": "allowed_tools",
            **allowed,
        }:
            return _allowed_tools(allowed)
    if (name := _function_name(choice)) is not None:
        return ToolChoice("required", (name,), one_call=True)
    raise _refusal(
        "--tool-choice must be auto, none, required or a function's name, which may be written "
        f"as {_NAMED}.",
        param="tool_choice",
    )


def _allowed_tools(allowed: Mapping[object, Any]) -> ToolChoice:
    match allowed:
        case {"mode": "auto", "tools": []}:
            return ToolChoice("none")
        case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
            names = [name for name in map(_function_name, tools) if name is not None]
            if len(names) == len(tools):
                return ToolChoice(mode, tuple(names))
    raise _refusal(
        "A --tool-choice of type allowed_tools needs a mode, which is auto or required, and "
        f"tools, which is a list of functions such as {_NAMED}.",
        param="tool_choice",
    )


def _function_name(reference: object) -> str | None:
    match reference:
        case (
            str(name)
            | {"type": "function", "function": {"name": str(name)}}
            | {"type": "function", "name": str(name)}
        ):
            return name
    return None
