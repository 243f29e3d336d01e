"""The body of a request, laid over the settings that the command line gave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from xrun.errors import UsageError
from xrun.fields import Object, checked, declared, keywords, setting
from xrun.prompt.messages import Prompt
from xrun.protocols.openai.history import plain_choice, plain_messages, plain_tools
from xrun.protocols.openai.synonyms import with_own_names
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
    include_reasoning: bool = True  # vLLM's and OpenRouter's
    best_of: int | None = None
    add_special_tokens: bool | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = setting(ge=0)


_AS_GIVEN = (
    *declared(Sampling),
    *("max_tokens", "stop", "ignore_eos", "raw", "think", "system", "reasoning_effort"),
    *("min_tokens", "stop_token_ids", "logit_bias", "prompt_logprobs"),
    *("tool_choice", "parallel_tool_calls", "thinking_budget", "cache_salt"),
)
_NO_TEMPLATE: dict[str, Any] = dict.fromkeys(
    ("system", "think", "reasoning_effort", "chat_template_kwargs", "tools", "thinking_budget")
) | {"tool_choice": "auto"}
_HARMLESS = ("model", "stream", "stream_options", "user", "metadata", "store", "service_tier")
_KNOWN = {*_AS_GIVEN, *declared(_Body), *_HARMLESS}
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
    is_text_completion: bool  # It came to /v1/completions.
    echo: bool
    ignored: list[str]  # keys that mean nothing here
    custom_tools: frozenset[str] = frozenset()  # the functions whose calls go back as free text
    include_reasoning: bool = True

    def choices(self) -> Iterator[tuple[Prompt, Settings]]:
        """In the order of their indices. With one seed, a prompt's choices would all be alike."""
        seed = self.settings.seed
        for prompt, number in product(self.prompts, range(self.n)):
            if number and seed is not None and seed != -1:
                yield prompt, replace(self.settings, seed=(seed % 2**63 + number) % 2**63)
            else:
                yield prompt, self.settings


def read_body(given: Object, defaults: Settings, is_text_completion: bool = False) -> ChatRequest:
    """A text completion is a body for /v1/completions, whose prompts pass no chat template."""
    given = with_own_names(given)
    body = _Body(**checked(_Body, given, "{}"))
    prompts = _prompts(body, is_text_completion)
    _refuse_unsupported(body, prompts, is_text_completion)
    changes = _changes(body, defaults) | {key: given[key] for key in _AS_GIVEN if key in given}
    tools, custom_tools = plain_tools(body.tools or ())
    if body.tools is not None:
        changes["tools"] = tools or None
    if "tool_choice" in changes:
        changes["tool_choice"] = plain_choice(changes["tool_choice"])
    if body.max_completion_tokens:
        changes["max_tokens"] = body.max_completion_tokens
    if is_text_completion:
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
        is_text_completion=is_text_completion,
        echo=body.echo,
        ignored=ignored,
        custom_tools=custom_tools,
        include_reasoning=body.include_reasoning,
    )


def _refuse_unsupported(body: _Body, prompts: list[Prompt], is_text_completion: bool) -> None:
    """The fields whose neutral value depends on the rest of the request."""
    # A chat template writes its own special tokens, and a text to continue gets the tokenizer's.
    adds_tokens = is_text_completion and any(isinstance(prompt, str) for prompt in prompts)
    neutral = {
        "best_of": (None, 1, body.n),
        "echo": (False, is_text_completion),
        "add_special_tokens": (None, is_text_completion, adds_tokens),
    }
    for key, values in neutral.items():
        if getattr(body, key) not in values:
            raise UsageError(f"{key} is not supported. Remove it.", param=key, code="unsupported")


def _prompts(body: _Body, is_text_completion: bool) -> list[Prompt]:
    if (body.prompt is None) == (body.messages is None):
        raise UsageError('Give either prompt or messages, as in {"prompt": "Hello"}.')
    prompts: list[Any] = [body.prompt or plain_messages(body.messages or ()) or ""]
    match body.prompt:
        case [str() | list(), *_] if is_text_completion:
            prompts = list(body.prompt)
        case [first, *_] if not isinstance(first, int | float):
            raise UsageError("prompt must be a string, or a list of token ids.", param="prompt")
    if body.messages and isinstance(body.messages[0], int | float):
        raise UsageError("Message 1 has no role. Token ids go under prompt.", param="messages")
    if len(prompts) * body.n > MOST_CHOICES:
        raise UsageError(f"One request may ask for {MOST_CHOICES} choices. Split it.", param="n")
    # White space can be continued.
    if not all(x.strip() if isinstance(x, str) and not is_text_completion else x for x in prompts):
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
    if body.logprobs is False:
        changes["logprobs"] = None
    elif body.top_logprobs is not None:
        changes["logprobs"] = body.top_logprobs
    elif body.logprobs is not None:
        changes["logprobs"] = (defaults.logprobs or 0) if body.logprobs is True else body.logprobs
    return changes


def _schema(response_format: Object) -> Object | None:
    if response_format["type"] == "json_schema":
        return dict(response_format["json_schema"]["schema"])
    return {"type": "object"} if response_format["type"] == "json_object" else None
