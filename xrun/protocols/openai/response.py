"""The body of a response."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from xrun.answer.completion import Completion
from xrun.fields import Object
from xrun.protocols.openai.message import reply_message
from xrun.protocols.openai.request import ChatRequest

Decode = Callable[[Iterable[int]], str]
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def response_body(
    request: ChatRequest, completions: Sequence[Completion], model: str, key: str, decode: Decode
) -> dict[str, Any]:
    """`completions` answer the request's choices. `decode` spells a prompt that is echoed."""
    body = lazy_response_body(request, completions, model, key, decode)
    return body | {"choices": list(map(_listed, body["choices"]))}


def _listed(choice: dict[str, Any]) -> dict[str, Any]:
    if "prompt_logprobs" in choice:
        choice["prompt_logprobs"] = list(choice["prompt_logprobs"])
    if choice["logprobs"] and "content" in choice["logprobs"]:
        choice["logprobs"] = {"content": list(choice["logprobs"]["content"])}
    return choice


def lazy_response_body(
    request: ChatRequest, completions: Sequence[Completion], model: str, key: str, decode: Decode
) -> dict[str, Any]:
    """Its `choices` are an iterator, and log-probabilities are made as they are read."""
    choices = _choices(request, completions, decode)
    return heading(request, model, key) | {"choices": choices, "usage": usage(request, completions)}


def _choices(
    request: ChatRequest, completions: Sequence[Completion], decode: Decode
) -> Iterator[dict[str, Any]]:
    echo: str | None = None
    echo_columns: dict[str, Any] = {}
    for index, completion in enumerate(completions):
        scores, own = completion.entries("prompt_logprobs"), completion.entries("logprobs")
        if not request.is_text_completion:
            choice = _chat_choice(request, completion)
        else:
            if index % request.n == 0:  # The first choice of a prompt.
                echo = echoed(request, index, decode)
                is_scored = echo is not None and own is not None
                echo_columns = logprob_columns(scores if scores and is_scored else [])
            choice = _text_choice(completion, echo or "", echo_columns)
        if scores and not (request.echo and own):
            choice["prompt_logprobs"] = scores
        yield {"index": index, **choice, "finish_reason": completion.finish_reason}


def heading(request: ChatRequest, model: str, key: str) -> dict[str, Any]:
    return {
        "id": f"cmpl-{key}" if request.is_text_completion else f"chatcmpl-{key}",
        "object": "text_completion" if request.is_text_completion else "chat.completion",
        "created": int(time.time()),
        "model": model,
    }


def usage(request: ChatRequest, completions: Sequence[Completion]) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompts = [each.usage for each in completions[:: request.n]]
    read = sum(each.prompt_tokens for each in prompts)
    written = sum(each.usage.completion_tokens for each in completions)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
    }


def echoed(request: ChatRequest, index: int, decode: Decode) -> str | None:
    if not request.echo:
        return None
    prompt: Any = request.prompts[index // request.n]
    return prompt if isinstance(prompt, str) else decode(map(int, prompt))


def logprob_columns(entries: Sequence[Object], offset: int = 0) -> dict[str, Any]:
    """The older form, which /v1/completions keeps."""
    columns: dict[str, Any] = {name: [] for name in _COLUMNS}
    for each in entries:  # In one pass, since reading an entry makes it.
        row = each["token"], each["logprob"], _by_token(each), offset
        for name, value in zip(_COLUMNS, row, strict=True):
            columns[name].append(value)
        offset += len(each["token"])
    return columns


def _by_token(entry: Object) -> dict[str, float] | None:
    if entry["logprob"] is None:
        return None
    found: dict[str, float] = {}
    for each in (*entry["top_logprobs"], entry):  # Parts of characters all read alike.
        found.setdefault(each["token"], each["logprob"])
    return found


def _chat_choice(request: ChatRequest, completion: Completion) -> dict[str, Any]:
    message, logprobs = reply_message(request, completion), completion.entries("logprobs")
    return {"message": message, "logprobs": None if logprobs is None else {"content": logprobs}}


def _text_choice(completion: Completion, echo: str, echo_columns: Object) -> dict[str, Any]:
    entries, logprobs = completion.entries("logprobs"), None
    if entries is not None:
        own = logprob_columns(entries, sum(map(len, echo_columns["tokens"])))
        logprobs = {name: echo_columns[name] + column for name, column in own.items()}
    return {"text": echo + completion.text, "logprobs": logprobs}
