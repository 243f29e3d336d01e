"""The body of a request, laid over the settings that the command line gave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from xrun.errors import UsageError
from xrun.fields import Object, checked, declared, keywords, setting
from xrun.prompt.messages import Prompt
from xrun.sampling import Sampling
from xrun.settings import Settings

MOST_CHOICES = 128  # of one request: n for each of its prompts


@dataclass(frozen=True, kw_only=True)
class _Body:
    """The fields that `Settings` lacks, or has in another form."""

    prompt: str | Sequence[Any] | None = None
    n: int = setting(1, ge=1, le=MOST_CHOICES)
    echo: bool = False
    messages: Sequence[Any] | None = None
    max_completion_tokens: int | None = setting(ge=1)
    chat_template_kwargs: Object | None = None
    response_format: Object | None = None
    tools: Sequence[Any] | None = None
    thinking_token_budget: int | None = setting(ge=0)  # vLLM's name
    logprobs: bool | int | None = None
    top_logprobs: int | None = setting(ge=0)


_AS_GIVEN = (
    *declared(Sampling),
    *("max_tokens", "stop", "ignore_eos", "raw", "think", "system", "reasoning_effort"),
    *("min_tokens", "stop_token_ids", "logit_bias", "prompt_logprobs"),
    *("tool_choice", "parallel_tool_calls", "thinking_budget"),
)
# These would change the answer, so ignoring them would give wrong text. Their neutral values pass.
_UNSUPPORTED = {"best_of": 1, "add_generation_prompt": True} | dict.fromkeys(
    (
        *("bad_words", "suffix", "allowed_token_ids"),
        *("functions", "function_call", "audio", "continue_final_message", "structured_outputs"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    )
)
_NO_TEMPLATE: dict[str, Any] = dict.fromkeys(
    ("system", "think", "reasoning_effort", "chat_template_kwargs", "tools", "thinking_budget")
) | {"tool_choice": "auto"}
_HARMLESS = ("model", "stream", "stream_options", "user", "metadata", "store", "service_tier")
_KNOWN = {*_AS_GIVEN, *declared(_Body), *_UNSUPPORTED, *_HARMLESS}
# What a request calls the options that it can set.
FIELD_NAMES = {flag: name for flag, name in keywords(Settings).items() if name in _KNOWN} | {
    "--schema": "response_format",
    "--no-think": '"think": false',
}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    prompts: list[Prompt]  # Content parts pass through as they are.
    settings: Settings
    n: int
    continues: bool  # It came to /v1/completions.
    echo: bool
    ignored: list[str]  # keys that mean nothing here

    def choices(self) -> Iterator[tuple[Prompt, Settings]]:
        """In the order of their indices. With one seed, a prompt's choices would all be alike."""
        seed = self.settings.seed
        for prompt, number in product(self.prompts, range(self.n)):
            if number and seed is not None and seed != -1:
                yield prompt, replace(self.settings, seed=(seed % 2**63 + number) % 2**63)
            else:
                yield prompt, self.settings


def read_body(given: Object, defaults: Settings, continues: bool = False) -> ChatRequest:
    """With `continues` the body is for /v1/completions, and its prompts pass no template."""
    given = {key: value for key, value in given.items() if value is not None}
    body = _Body(**checked(_Body, given, "{}"))
    for key, neutral in (
        _UNSUPPORTED | {"best_of": body.n, "echo": continues and body.echo}
    ).items():
        if key in given and (given[key] not in (neutral, 1) if neutral else given[key]):
            raise UsageError(f"{key} is not supported. Remove it.", param=key, code="unsupported")
    prompts = _prompts(body, continues)
    changes = _changes(body, defaults) | {key: given[key] for key in _AS_GIVEN if key in given}
    if body.max_completion_tokens:
        changes["max_tokens"] = body.max_completion_tokens
    if continues:
        changes = _NO_TEMPLATE | changes | {"raw": True}
        if body.echo and changes.get("logprobs") is not None:
            changes["prompt_logprobs"] = changes["logprobs"]
    try:
        settings = replace(defaults, **changes)
    except UsageError as error:
        error.respell(FIELD_NAMES)
        raise
    ignored = [key for key in given if key not in _KNOWN]
    return ChatRequest(
        prompts=prompts,
        settings=settings,
        n=body.n,
        continues=continues,
        echo=body.echo,
        ignored=ignored,
    )


def _prompts(body: _Body, continues: bool) -> list[Prompt]:
    if (body.prompt is None) == (body.messages is None):
        raise UsageError('Give either prompt or messages, as in {"prompt": "Hello"}.')
    prompts: list[Any] = [body.prompt or body.messages or ""]
    match body.prompt:
        case [str() | list(), *_] if continues:
            prompts = list(body.prompt)
        case [first, *_] if not isinstance(first, int | float):
            raise UsageError("prompt must be a string, or a list of token ids.", param="prompt")
    if body.messages and isinstance(body.messages[0], int | float):
        raise UsageError("Message 1 has no role. Token ids go under prompt.", param="messages")
    if len(prompts) * body.n > MOST_CHOICES:
        raise UsageError(f"One request may ask for {MOST_CHOICES} choices. Split it.", param="n")
    # White space can be continued.
    if not all(x.strip() if isinstance(x, str) and not continues else x for x in prompts):
        raise UsageError("The prompt is empty. Give it some text.", param="prompt")
    return prompts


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
    if body.thinking_token_budget is not None:
        changes["thinking_budget"] = body.thinking_token_budget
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
