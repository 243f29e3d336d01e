"""Other servers' names for what xrun can do, rewritten as the fields of a chat body.

A batch row may carry data of its own under a common word such as `reasoning` or `options`. So such
a word counts as a setting only if its value has the shape that some server gives it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from xrun.errors import UsageError
from xrun.fields import Object, declared
from xrun.io.json_input import parse_json
from xrun.prompt.probe import EFFORTS
from xrun.protocols.openai.parts import schema_format
from xrun.protocols.openai.unsupported import UNSUPPORTED, USE_A_SCHEMA, refuse_unless_neutral
from xrun.protocols.reading import Fields
from xrun.settings import Settings

_NAMES = {
    "enable_thinking": "think",  # Qwen
    "thinking_token_budget": "thinking_budget",  # vLLM
    "thinking_budget_tokens": "thinking_budget",  # llama.cpp, as are the next three
    "reasoning_budget_tokens": "thinking_budget",
    "reasoning_budget": "thinking_budget",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",  # Anthropic
    "min_new_tokens": "min_tokens",  # SGLang
    "extra_key": "cache_salt",
    "random_seed": "seed",  # Mistral
}
_TOKEN_LIMITS = ("max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
_NO_LIMIT = declared(Settings)["max_tokens"].bounds["le"]
# Objects whose keys are settings: Ollama's, SGLang's, NIM's, and what OpenAI's package unwraps.
_GROUPS = ("options", "sampling_params", "nvext", "extra_body")
_SETTINGS = {*declared(Settings), "response_format", "max_completion_tokens", "n"}
_SWITCHES = {"enabled": True, "on": True, "disabled": False, "off": False}
# Of vLLM's structured_outputs. xrun has no fallback, and leaves no white space to the model.
_OUTPUT_KEYS = ("json", "json_object", "disable_fallback", "disable_any_whitespace")
_LOOSE_FORMATS = ({"type": "text"}, {"type": "json_object"})


class _Found(NamedTuple):
    path: str  # as the client wrote it
    name: str  # in a chat body
    value: Any


def with_own_names(given: Object) -> dict[str, Any]:
    """The same request with no synonym, unsupported field or null. Unknown keys stay.

    A second pass changes nothing.
    """
    body, own, others = Fields(dict(given)), {}, list[_Found]()
    for key in _keys(body):
        if key in _GROUPS and isinstance(given[key], dict):
            others += _group(body.inner(key))
        elif (found := _read(body, key)) is None:
            own[key] = given[key]
        else:
            others += found
    paths: dict[str, str] = {}
    for path, name, value in others:
        # The server and a batch put their default under max_tokens, so another limit wins.
        is_default = name == "max_tokens" and name not in paths
        own[name] = value if is_default else _joined(name, own.get(name), value)
        if own[name] is None:
            raise UsageError(
                f"{path} contradicts {paths.get(name, name)}. Give one of them.",
                param=path,
                code="invalid_value",
            )
        paths[name] = path
    return own


def _keys(owner: Fields) -> list[str]:
    return [key for key, value in owner.values.items() if value is not None]


def _joined(name: str, first: Any, second: Any) -> Any:
    """None if they disagree. Clients that suit many servers send one setting under many names."""
    if first in (None, second, []):
        return second
    if second == []:
        return first
    if name == "chat_template_kwargs" and isinstance(first, dict) and isinstance(second, dict):
        return first | second if first | second == second | first else None
    if name == "response_format":  # Each of the loose formats allows what a stricter one gives.
        for loose in _LOOSE_FORMATS:
            if loose in (first, second):
                return second if first == loose else first
    return None


def _group(group: Fields) -> Iterator[_Found]:
    for key in _keys(group):
        if (found := _read(group, key)) is not None:
            yield from found
        elif key in _SETTINGS:
            yield _Found(group.path(key), key, group.get(key))


def _read(owner: Fields, key: str) -> list[_Found] | None:
    """What this field sets. None if it is xrun's own, or unknown."""
    value, path = owner.get(key), owner.path(key)
    if key in _NAMES:
        return _setting(owner, key, _NAMES[key])
    if key in _TOKEN_LIMITS:
        if isinstance(value, int | float) and (value in (-1, -2) or value > _NO_LIMIT):
            return [_Found(path, "max_tokens", _NO_LIMIT)]
        return _setting(owner, key, "max_tokens")
    match key, value:
        case "n_cmpl", _:
            return [_Found(path, "n", value)]
        case "n_probs", _:
            return [_Found(path, "top_logprobs", value)] if value else []
        case "do_sample", _:
            return [] if owner.need(key, bool) else [_Found(path, "temperature", 0)]
        case "reasoning_format", "hidden":  # Groq
            return [_Found(path, "include_reasoning", False)]
    if key in UNSUPPORTED:
        refuse_unless_neutral(owner, key)
        return []
    found = _reasoning(owner, key)
    return _constraint(owner, key) if found is None else found


def _setting(owner: Fields, key: str, name: str) -> list[_Found]:
    """It is checked here, so that an error names the field that was sent."""
    if (value := owner.get(key)) is None:
        return []
    try:
        declared(Settings)[name].check(value, owner.path(key))
    except UsageError as error:
        error.param = owner.path(key)
        raise
    return [_Found(owner.path(key), name, value)]


def _reasoning(owner: Fields, key: str) -> list[_Found] | None:
    path = owner.path(key)
    match key, owner.get(key):
        case "preserve_thinking" | "clear_thinking", _:  # Qwen's and GLM's templates read these.
            return [_Found(path, "chat_template_kwargs", {key: owner.need(key, bool)})]
        case "thinking" | "reasoning", bool(think):
            return [_Found(path, "think", think)]
        case "thinking" | "reasoning" | "think", str(word) if word in _SWITCHES:
            return [_Found(path, "think", _SWITCHES[word])]
        case "thinking" | "reasoning" | "think", str(word) if word in EFFORTS:  # Ollama
            return [_Found(path, "reasoning_effort", word)]
        case "thinking", dict():
            return list(_thinking_object(owner.inner(key)))
        case "reasoning", dict():
            return list(_reasoning_object(owner.inner(key)))
    return None


def _thinking_object(thinking: Fields) -> Iterator[_Found]:
    """Anthropic's and DeepSeek's. `adaptive`, and any newer type, leaves it to the model."""
    think = _SWITCHES.get(thinking.need("type", str)) if thinking.values else None
    if think is not None:
        yield _Found(thinking.path("type"), "think", think)
    if think is not False:
        yield from _setting(thinking, "budget_tokens", "thinking_budget")
    if thinking.get("clear_thinking") is not None:
        yield from _reasoning(thinking, "clear_thinking") or ()


def _reasoning_object(reasoning: Fields) -> Iterator[_Found]:
    """OpenRouter's, which extends that of OpenAI's Responses."""
    yield from _setting(reasoning, "enabled", "think")
    yield from _setting(reasoning, "effort", "reasoning_effort")
    yield from _setting(reasoning, "max_tokens", "thinking_budget")
    if reasoning.get("max_tokens") and reasoning.get("enabled") is None:
        yield _Found(reasoning.path("max_tokens"), "think", True)
    if reasoning.get("exclude", bool):
        yield _Found(reasoning.path("exclude"), "include_reasoning", False)


def _constraint(owner: Fields, key: str) -> list[_Found] | None:
    match key, owner.get(key):
        case "response_format", _:
            return _format(owner, key)
        case "output_format", dict():  # Anthropic
            return _format(owner, key)
        case "output_config", dict():
            config = owner.inner(key)
            return _format(config, "format") + _setting(config, "effort", "reasoning_effort")
        case "text", dict():  # OpenAI's Responses
            return _format(owner.inner(key), "format")
        case "format", "json":  # Ollama
            return [_Found(owner.path(key), "response_format", {"type": "json_object"})]
        case ("guided_json" | "json_schema", _) | ("format", dict()) | ("schema", {"type": _}):
            return _schema(owner, key)
        case "structured_outputs", _:  # vLLM
            return list(_structured_outputs(owner.inner(key)))
    return None


def _structured_outputs(outputs: Fields) -> Iterator[_Found]:
    for key in _keys(outputs):
        if key not in _OUTPUT_KEYS and outputs.get(key):
            raise outputs.refusal(key, f"is not supported. {USE_A_SCHEMA}", "unsupported")
    yield from _schema(outputs, "json")
    if outputs.get("json_object", bool):
        yield _Found(outputs.path("json_object"), "response_format", {"type": "json_object"})


def _schema(owner: Fields, key: str) -> list[_Found]:
    """vLLM and SGLang also take a schema as JSON text."""
    schema = owner.get(key, dict, str)
    if schema in (None, "") or (schema == {} and key != "json_schema"):  # There it is any JSON.
        return []
    if isinstance(schema, str):
        schema = parse_json(schema, owner.path(key))
    if not isinstance(schema, dict):
        raise owner.refusal(key, "must be a JSON Schema.")
    return [_Found(owner.path(key), "response_format", schema_format(schema))]


def _format(owner: Fields, key: str) -> list[_Found]:
    """Chat has the schema in a wrapper. The other APIs and llama.cpp have it beside the type."""
    if not (form := owner.inner(key)).values:
        return []
    kind = form.one_of("type", "text", "json_object", "json_schema")
    holder = form.inner("json_schema") if form.get("json_schema") is not None else form
    if kind != "json_schema" and not holder.get("schema"):
        return [_Found(owner.path(key), "response_format", {"type": kind})]
    if kind == "text":
        raise form.refusal("type", "is text, which takes no schema. Make it json_schema.")
    return [_Found(owner.path(key), "response_format", schema_format(holder.need("schema", dict)))]
