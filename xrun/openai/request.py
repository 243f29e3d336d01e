"""The body of a request, laid over the settings that the command line gave."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from xrun.errors import UsageError
from xrun.fields import Object, checked, declared, keywords, setting
from xrun.prompt.messages import Prompt
from xrun.sampling import Sampling
from xrun.settings import Settings


@dataclass(frozen=True, kw_only=True)
class _Body:
    """The fields that `Settings` lacks, or has in another form."""

    prompt: str | None = None
    messages: Sequence[Any] | None = None
    max_completion_tokens: int | None = setting(ge=1)
    chat_template_kwargs: Object | None = None
    response_format: Object | None = None
    tools: Sequence[Any] | None = None
    parallel_tool_calls: bool = True
    logprobs: bool | int | None = None
    top_logprobs: int | None = setting(ge=0)


_AS_GIVEN = (
    *declared(Sampling),
    *("max_tokens", "stop", "ignore_eos", "raw", "think", "system", "reasoning_effort"),
    "tool_choice",
)
# These would change the answer, so ignoring them would give wrong text. Their neutral values pass.
_UNSUPPORTED = {"n": 1, "best_of": 1, "add_generation_prompt": True} | dict.fromkeys(
    (
        *("logit_bias", "min_tokens", "stop_token_ids", "bad_words", "echo", "suffix"),
        *("functions", "function_call", "audio", "continue_final_message", "structured_outputs"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    )
)
_HARMLESS = ("model", "stream", "stream_options", "user", "metadata", "store", "service_tier")
_KNOWN = {*_AS_GIVEN, *declared(_Body), *_UNSUPPORTED, *_HARMLESS}
# What a request calls the options that it can set.
FIELD_NAMES = {flag: name for flag, name in keywords(Settings).items() if name in _KNOWN} | {
    "--schema": "response_format",
    "--no-think": '"think": false',
}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    prompt: Prompt  # Content parts pass through as they are.
    settings: Settings
    one_call: bool  # parallel_tool_calls is false
    ignored: list[str]  # keys that mean nothing here


def read_body(given: Object, defaults: Settings) -> ChatRequest:
    given = {key: value for key, value in given.items() if value is not None}
    body = _Body(**checked(_Body, given, "{}"))
    for key, neutral in _UNSUPPORTED.items():
        if key in given and (given[key] != neutral if neutral else given[key]):
            fix = "Ask once for each answer." if key == "n" else "Remove it."
            raise UsageError(f"{key} is not supported. {fix}", param=key, code="unsupported")
    prompt = _prompt(body)
    changes = _changes(body, defaults) | {key: given[key] for key in _AS_GIVEN if key in given}
    if body.max_completion_tokens:
        changes["max_tokens"] = body.max_completion_tokens
    try:
        settings = replace(defaults, **changes)
    except UsageError as error:
        error.respell(FIELD_NAMES)
        raise
    ignored = [key for key in given if key not in _KNOWN]
    return ChatRequest(
        prompt=prompt, settings=settings, one_call=not body.parallel_tool_calls, ignored=ignored
    )


def _prompt(body: _Body) -> Prompt:
    if (body.prompt is None) == (body.messages is None):
        raise UsageError('Give either prompt or messages, as in {"prompt": "Hello"}.')
    prompt: Prompt = body.prompt or body.messages or ""
    if isinstance(prompt, str) and not prompt.strip():
        raise UsageError("The prompt is empty. Give it some text.")
    return prompt


def _changes(body: _Body, defaults: Settings) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    match body.messages:
        case [{"role": "system" | "developer"}, *_]:
            changes["system"] = None
    if variables := body.chat_template_kwargs:
        changes["chat_template_kwargs"] = {**(defaults.chat_template_kwargs or {}), **variables}
        for key, variable in (("think", "enable_thinking"), ("reasoning_effort",) * 2):
            if variable in variables:  # The request wins over the option.
                changes[key] = None
    if body.response_format is not None:
        changes["schema"] = _schema(body.response_format)
    if body.tools is not None:
        changes["tools"] = body.tools or None
    if body.logprobs is False:
        changes["logprobs"] = None
    elif body.top_logprobs is not None:
        changes["logprobs"] = body.top_logprobs
    elif body.logprobs is not None:
        changes["logprobs"] = (defaults.logprobs or 0) if body.logprobs is True else body.logprobs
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
        '{"type": "json_schema", "json_schema": {"schema": {...}}}.',
        param="response_format",
    )
