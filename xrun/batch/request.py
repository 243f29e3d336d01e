"""What one row asks: OpenAI's request fields, laid over the command's own settings."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from xrun.batch.rows import EXAMPLE
from xrun.errors import UsageError
from xrun.io.text import MAX_TEXT_BYTES
from xrun.prompt.messages import Prompt
from xrun.sampling import Sampling
from xrun.settings import Settings

DEFAULT_MAX_TOKENS = 2048
_URL = "/v1/chat/completions"

_AS_GIVEN = (  # Settings checks these.
    *(field.name for field in fields(Sampling)),
    *("max_tokens", "stop", "ignore_eos", "raw", "think", "system", "reasoning_effort"),
    "tool_choice",
)
_FLAG, _TEXT = (bool, "true or false"), (str, "a string")
_LIST, _OBJECT = (list, "a list"), (dict, "an object")
_TRANSLATED: dict[str, tuple[Any, str]] = {
    "prompt": _TEXT,
    "messages": _LIST,
    "max_completion_tokens": (int, "a whole number"),
    "chat_template_kwargs": _OBJECT,
    "response_format": _OBJECT,
    "tools": _LIST,
    "parallel_tool_calls": _FLAG,
    "logprobs": (int, "true or false"),
    "top_logprobs": (int, "a whole number"),
}
# These would change the answer, so ignoring them would give wrong text. Their neutral values pass.
_UNSUPPORTED = {"n": 1, "best_of": 1, "add_generation_prompt": True} | dict.fromkeys(
    (
        *("logit_bias", "min_tokens", "stop_token_ids", "bad_words", "echo", "suffix"),
        *("functions", "function_call", "audio", "continue_final_message", "structured_outputs"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    )
)
_HARMLESS = (
    *("custom_id", "method", "url", "body", "model", "stream", "stream_options"),
    *("user", "metadata", "store", "service_tier"),
)
_KNOWN = {*_AS_GIVEN, *_TRANSLATED, *_UNSUPPORTED, *_HARMLESS}


@dataclass(frozen=True, kw_only=True)
class RowRequest:
    prompt: Prompt  # Content parts pass through as they are.
    settings: Settings
    one_call: bool  # parallel_tool_calls is false
    ignored: list[str]  # keys that mean nothing here


def read_request(value: Mapping[str, Any], defaults: Settings) -> RowRequest:
    if value.get("url") not in (None, _URL, _URL.removeprefix("/v1")):
        raise UsageError(f'Only the url {_URL} is served. To continue text, add "raw": true.')
    if not isinstance(inner := value.get("body", {}), dict):
        raise UsageError(f"body must be an object, such as {EXAMPLE}.")
    body = {key: item for key, item in {**value, **inner}.items() if item is not None}
    _check_fields(body)
    prompt = _prompt(body)
    changes = _changes(body, defaults)
    if _has_system_message(prompt):
        changes.setdefault("system", None)
    try:
        settings = replace(defaults, **changes)
    except UsageError as error:
        message = str(error)
        for key in changes:
            message = message.replace(f"--{key.replace('_', '-')} ", f"{key} ")
        raise UsageError(message) from error
    if settings.token_limit is None:
        settings = replace(settings, max_tokens=DEFAULT_MAX_TOKENS)
    return RowRequest(
        prompt=prompt,
        settings=settings,
        one_call=body.get("parallel_tool_calls") is False,
        ignored=[key for key in body if key not in _KNOWN],
    )


def _check_fields(body: Mapping[str, Any]) -> None:
    for key, (kind, words) in _TRANSLATED.items():
        if key in body and not isinstance(body[key], kind):
            raise UsageError(f"{key} must be {words}.")
    for key, neutral in _UNSUPPORTED.items():
        if key in body and (body[key] != neutral if neutral else body[key]):
            fix = "Write a row for each answer." if key == "n" else "Remove it."
            raise UsageError(f"{key} is not supported. {fix}")


def _prompt(body: Mapping[str, Any]) -> Prompt:
    if ("prompt" in body) == ("messages" in body):
        raise UsageError(f"A row needs either prompt or messages. Write it like {EXAMPLE}.")
    prompt: Prompt = body.get("prompt", body.get("messages"))
    if isinstance(prompt, str) and not prompt.strip():
        raise UsageError("The prompt is empty. Give it some text.")
    # Tokenizing this much would take gigabytes, only to find it too long.
    if _text_size(prompt) > MAX_TEXT_BYTES:
        raise UsageError(f"The prompt is longer than {MAX_TEXT_BYTES // 2**20} MiB. Shorten it.")
    return prompt


def _text_size(value: object) -> int:
    if isinstance(value, dict):
        return _text_size(value.get("content")) + _text_size(value.get("text"))
    if isinstance(value, list):
        return sum(map(_text_size, value))
    return len(value) if isinstance(value, str) else 0


def _has_system_message(prompt: Prompt) -> bool:
    match prompt:
        case [{"role": "system" | "developer"}, *_]:
            return True
    return False


def _changes(body: Mapping[str, Any], defaults: Settings) -> dict[str, Any]:
    changes = {key: body[key] for key in _AS_GIVEN if key in body}
    if "max_completion_tokens" in body:
        changes["max_tokens"] = body["max_completion_tokens"]
    if variables := body.get("chat_template_kwargs"):
        changes["chat_template_kwargs"] = {**(defaults.chat_template_kwargs or {}), **variables}
        for key, variable in (("think", "enable_thinking"), ("reasoning_effort",) * 2):
            if variable in variables:  # The row wins over the option.
                changes.setdefault(key, None)
    if "response_format" in body:
        changes["schema"] = _schema(body["response_format"])
    if "tools" in body:
        changes["tools"] = body["tools"] or None
    if (wanted := body.get("logprobs")) is False:
        changes["logprobs"] = None
    elif wanted is True or "top_logprobs" in body:
        changes["logprobs"] = body.get("top_logprobs", defaults.logprobs or 0)
    elif wanted is not None:
        changes["logprobs"] = wanted
    return changes


def _schema(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError(
        "response_format must have the type text or json_object, or be like "
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )
