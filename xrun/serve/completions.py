"""OpenAI's /v1/chat/completions and /v1/completions."""

from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from xrun.answer.completion import Completion
from xrun.answer.events import End
from xrun.errors import UsageError
from xrun.protocols.openai.chunks import ChatChunks, TextChunks
from xrun.protocols.openai.request import ChatRequest
from xrun.protocols.openai.response import Decode, echoed, heading, lazy_response_body, usage
from xrun.serve.errors import HttpError
from xrun.serve.request_stream import RequestStream
from xrun.serve.service import Service
from xrun.serve.wire import event_stream, json_pieces, sse

_DEFAULT_TEXT_TOKENS = 16  # as OpenAI's


async def chat_completions(service: Service, http: Request) -> Response:
    return await _answer(service, http, await service.read_json(http), is_text_completion=False)


async def completions(service: Service, http: Request) -> Response:
    body = await service.read_json(http)
    if body.get("max_tokens") is None:
        body["max_tokens"] = service.defaults.token_limit or _DEFAULT_TEXT_TOKENS
    return await _answer(service, http, body, is_text_completion=True)


def wants_stream(body: dict[str, Any]) -> bool:
    if not isinstance(stream := body.get("stream") or False, bool):
        raise UsageError("stream must be true or false.", param="stream")
    return stream


async def _answer(
    service: Service, http: Request, body: dict[str, Any], is_text_completion: bool
) -> Response:
    streams = wants_stream(body)
    # This is how a text is scored. The engine's last step samples a token in any case.
    only_echo = is_text_completion and body.get("echo") and body["max_tokens"] == 0 and not streams
    exchange = service.reserve(http)
    exchange.reuses = body.get("cache_prompt") is not False  # llama.cpp's name
    asked = body | {"max_tokens": 1} if only_echo else body
    request = await service.in_threadpool(service.read_request, asked, is_text_completion)
    await service.submit(http, exchange, request)
    if streams:
        options = body.get("stream_options")
        with_usage = isinstance(options, dict) and bool(options.get("include_usage"))
        return event_stream(_chunks(service, exchange, with_usage))
    ended = await exchange.completions()
    if only_echo:
        ended = list(map(_without_answer, ended))
    service.workers.load.values = exchange.logprobs
    name, decode = service.names[0], service.llm.tokenizer.spell
    return await service.respond(lazy_response_body(request, ended, name, exchange.key, decode))


def _without_answer(completion: Completion) -> Completion:
    return replace(
        completion,
        text="",
        finish_reason="length",
        logprobs=None if completion.entries("logprobs") is None else [],
        prompt_logprobs=completion.entries("prompt_logprobs"),
        usage=replace(completion.usage, completion_tokens=0),
    )


def _chunkers(request: ChatRequest, decode: Decode) -> list[ChatChunks | TextChunks]:
    if not request.is_text_completion:
        return [ChatChunks(request) for _ in range(request.n)]
    firsts = range(0, len(request.prompts) * request.n, request.n)
    echoes = [echoed(request, first, decode) for first in firsts]
    return [TextChunks(request, echo) for echo in echoes for _ in range(request.n)]


async def _chunks(
    service: Service, exchange: RequestStream, with_usage: bool
) -> AsyncIterator[str]:
    request, decode = exchange.request, service.llm.tokenizer.spell
    head = heading(request, service.names[0], exchange.key)
    if not request.is_text_completion:
        head["object"] += ".chunk"
    head |= {"usage": None} if with_usage else {}
    choices = await service.in_threadpool(_chunkers, request, decode, kind="text")
    try:
        async for index, event in exchange.events():
            if event is None:
                # Some clients do not count a comment, and those that ask for usage can read a chunk
                # with no choices. An empty delta would pass for the first token.
                yield ": keep-alive\n\n" + (sse(head | {"choices": []}) if with_usage else "")
            elif isinstance(event, End) and event.completion.entries("prompt_logprobs"):
                service.workers.load.values = exchange.logprobs
                choice = await service.in_threadpool(choices[index].take, event, kind="text")
                chunk = head | {"choices": iter([{"index": index, **(choice or {})}])}
                async for piece in service.written("data: ", json_pieces(chunk)):
                    yield piece
                yield "\n\n"
            elif choice := choices[index].take(event):
                yield sse(head | {"choices": [{"index": index, **choice}]})
        if with_usage:
            yield sse(head | {"choices": [], "usage": usage(request, await exchange.completions())})
    except HttpError as error:
        yield sse({"error": error.fields})
    yield "data: [DONE]\n\n"
