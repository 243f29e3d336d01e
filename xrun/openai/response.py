"""The body of a response."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from xrun.answer.completion import Completion
from xrun.fields import Object
from xrun.openai.request import ChatRequest
from xrun.prompt.messages import REASONING_KEYS

Decode = Callable[[Iterable[int]], str]


def response_body(
    request: ChatRequest, completions: Sequence[Completion], model: str, key: str, decode: Decode
) -> dict[str, Any]:
    """`completions` answer the request's choices. `decode` spells a prompt that is echoed."""
    body = lazy_response_body(request, completions, model, key, decode)
    return body | {"choices": list(body["choices"])}


def lazy_response_body(
    request: ChatRequest, completions: Sequence[Completion], model: str, key: str, decode: Decode
) -> dict[str, Any]:
    """Its `choices` are an iterator, so that a writer holds one at a time."""
    choices = _choices(request, completions, decode)
    return heading(request, model, key) | {"choices": choices, "usage": usage(request, completions)}


def _choices(
    request: ChatRequest, completions: Sequence[Completion], decode: Decode
) -> Iterator[dict[str, Any]]:
    echo: str | None = None
    echo_columns: dict[str, Any] = {}
    for index, completion in enumerate(completions):
        if not request.continues:
            choice = _chat_choice(completion)
        else:
            if index % request.n == 0:  # The first choice of a prompt.
                echo = echoed(request, index, decode)
                is_scored = echo is not None and completion.logprobs is not None
                echo_columns = logprob_columns((is_scored and completion.prompt_logprobs) or [])
            choice = _text_choice(completion, echo or "", echo_columns)
        if completion.prompt_logprobs and not (request.echo and completion.logprobs):
            choice["prompt_logprobs"] = completion.prompt_logprobs
        yield {"index": index, **choice, "finish_reason": completion.finish_reason}


def heading(request: ChatRequest, model: str, key: str) -> dict[str, Any]:
    return {
        "id": f"cmpl-{key}" if request.continues else f"chatcmpl-{key}",
        "object": "text_completion" if request.continues else "chat.completion",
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
    tokens = [each["token"] for each in entries]
    return {
        "tokens": tokens,
        "token_logprobs": [each["logprob"] for each in entries],
        "top_logprobs": list(map(_by_token, entries)),
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def _by_token(entry: Object) -> dict[str, float] | None:
    if entry["logprob"] is None:
        return None
    found: dict[str, float] = {}
    for each in (*entry["top_logprobs"], entry):  # Parts of characters all read alike.
        found.setdefault(each["token"], each["logprob"])
    return found


def _chat_choice(completion: Completion) -> dict[str, Any]:
    message, logprobs = dict(completion.message), completion.logprobs
    if completion.reasoning is not None:
        message |= dict.fromkeys(REASONING_KEYS, completion.reasoning)
    return {"message": message, "logprobs": None if logprobs is None else {"content": logprobs}}


def _text_choice(completion: Completion, echo: str, echo_columns: Object) -> dict[str, Any]:
    logprobs = None
    if completion.logprobs is not None:
        own = logprob_columns(completion.logprobs, sum(map(len, echo_columns["tokens"])))
        logprobs = {name: echo_columns[name] + column for name, column in own.items()}
    return {"text": echo + completion.text, "logprobs": logprobs}
