"""OpenAI's /v1/responses and Anthropic's /v1/messages."""

import re
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager

from starlette.requests import Request
from starlette.responses import Response

from xrun.answer.reasoning import find_tags
from xrun.errors import UsageError
from xrun.fields import Object
from xrun.protocols.anthropic import request as messages_request
from xrun.protocols.anthropic.reply import MessagesReply
from xrun.protocols.reply import Events, Reply
from xrun.protocols.responses import request as responses_request
from xrun.protocols.responses.echo import echo_request, echo_sampling
from xrun.protocols.responses.reply import ResponsesReply
from xrun.serve.completions import wants_stream
from xrun.serve.errors import OVERFLOW, HttpError, as_http
from xrun.serve.queries import encode
from xrun.serve.recall import recall
from xrun.serve.request_stream import RequestStream
from xrun.serve.service import Service
from xrun.serve.wire import event_stream, json_response, sse
from xrun.settings import Settings


async def responses(service: Service, http: Request) -> Response:
    body = await service.read_json(http)
    streams = wants_stream(body)
    turn, items = await recall(service, http, body)
    chat, origins = await service.in_threadpool(responses_request.read_responses, body, items)
    echo = await service.in_threadpool(echo_request, body)
    tags = find_tags(service.llm.tokenizer, (), 0)

    def new_reply(settings: Settings) -> Reply:
        sampling = echo_sampling(settings.sampling(service.llm.checkpoint.generation_config))
        closing = tags.closing if tags else None
        return ResponsesReply(service.names[0], echo | sampling, origins, closing, turn.keep)

    try:
        with _renaming(responses_request.FIELD_NAMES):
            exchange = await service.start(http, chat)
    except HttpError as error:
        if not (streams and error.code == OVERFLOW):
            raise
        # Codex shortens its history only when it learns of this from a stream.
        return event_stream(_refusal(new_reply(service.defaults), error))
    reply = new_reply(exchange.request.settings)

    def keep_unfinished() -> None:
        """A client that stops an answer keeps the part that it has, and refers to that by id."""
        if reply.body["status"] == "in_progress":
            turn.keep(reply.body)

    http.state.cleanup.callback(keep_unfinished)
    return await _answer(exchange, reply, streams)


async def messages(service: Service, http: Request) -> Response:
    body = await service.read_json(http)
    streams = wants_stream(body)
    chat = await _read_messages(service, body)
    messages_request.refuse_prefill(chat)
    with _renaming(messages_request.FIELD_NAMES):
        exchange = await service.start(http, chat)
    reply = MessagesReply(exchange.key, service.names[0], exchange.prompt_tokens[0])
    return await _answer(exchange, reply, streams)


async def count_tokens(service: Service, http: Request) -> Response:
    chat = await _read_messages(service, await service.read_json(http))
    with _renaming(messages_request.FIELD_NAMES):
        return json_response(
            {"input_tokens": len(await service.in_threadpool(encode, service, chat))}
        )


async def _read_messages(service: Service, body: Object) -> Object:
    return await service.in_threadpool(
        messages_request.read_messages, body, service.llm.plan.takes_images
    )


@contextmanager
def _renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Has an error in the chat body name the field that the client sent."""
    try:
        yield
    except (UsageError, HttpError) as raised:
        error = as_http(raised)
        # Further on in a sentence, a name with no underscore is a word.
        fields = "|".join(rf"(?<!\S){x}\b" if "_" in x else rf"^{x}\b" for x in names)
        message = re.sub(fields, lambda found: names[found[0]], str(error))
        param = error.param and names.get(error.param, error.param)
        raise HttpError(error.status, message, error.code, param) from raised


async def _answer(exchange: RequestStream, reply: Reply, streams: bool) -> Response:
    if streams:
        return event_stream(_stream(exchange, reply))
    async for _, event in exchange.events():
        if event is not None:
            deque(reply.take(event), maxlen=0)
    return json_response(reply.body)


async def _stream(exchange: RequestStream, reply: Reply) -> AsyncIterator[str]:
    yield _written(reply.begin())
    try:
        async for _, event in exchange.events():
            yield _written(reply.keep_alive() if event is None else reply.take(event))
    except HttpError as error:
        yield _written(reply.fail(error.fields))


async def _refusal(reply: Reply, error: HttpError) -> AsyncIterator[str]:
    yield _written(reply.begin()) + _written(reply.fail(error.fields))


def _written(events: Events) -> str:
    return "".join(sse(each, each["type"]) for each in events)
