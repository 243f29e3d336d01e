"""The routes that `xrun chat` uses: xrun's own settings go in, and its own events come out."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import copy_context
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from xrun.answer.events import End, Event
from xrun.errors import (
    PROMPT_WARNINGS,
    DeviceError,
    RunError,
    UsageError,
    XrunError,
    lack_of_memory,
)
from xrun.fields import Object, declared
from xrun.prompt.images.parts import image_part, needs_vision, part_source
from xrun.prompt.messages import Prompt
from xrun.protocols.native import PREFIX, VERSION, write_error, write_event
from xrun.protocols.openai.request import ChatRequest
from xrun.serve.errors import OVERFLOW, HttpError
from xrun.serve.limits import check_limits
from xrun.serve.request_stream import RequestStream
from xrun.serve.service import Service, kind_of
from xrun.serve.wire import event_stream, json_response, sse
from xrun.settings import Settings

T = TypeVar("T")
Handler = Callable[[Service, Request], Awaitable[Response]]

_FOR_TURNS = ("system", "think", "reasoning_effort", "thinking_budget", "chat_template_kwargs")


async def _model(service: Service, http: Request) -> Response:
    llm = service.llm

    def describe() -> object:
        variables = ("enable_thinking", "reasoning_effort")
        return {
            "protocol": VERSION,
            "info": llm.info._asdict(),
            "names": [*service.names, llm.options.model],
            "template_reads": list(filter(llm.tokenizer.template_reads, variables)),
        }

    if not service.is_well:
        raise service.refusal()
    return json_response(await service.in_threadpool(describe))


async def _count(service: Service, http: Request) -> Response:
    return await _look(service, http, service.llm.count)


async def _check(service: Service, http: Request) -> Response:
    return await _look(
        service, http, lambda *asked: len(service.llm.prepare(*asked).request.prompt)
    )


async def _look(
    service: Service, http: Request, count: Callable[[Prompt, Settings], int]
) -> Response:
    body = await service.read_json(http)
    (prompt, settings), early = await service.in_threadpool(_with_warnings, _read, service, body)
    kind = await service.in_threadpool(kind_of, [prompt], settings)
    tokens, late = await service.in_threadpool(_with_warnings, count, prompt, settings, kind=kind)
    return json_response({"tokens": tokens, "warnings": early + late})


def _with_warnings(work: Callable[..., T], *arguments: Any) -> tuple[T, list[str]]:
    """The context is the worker's own, which says whether it may wait for a heavy grammar."""
    context, warnings = copy_context(), list[str]()
    context.run(PROMPT_WARNINGS.set, warnings)
    return context.run(work, *arguments), warnings


async def _answer(service: Service, http: Request) -> Response:
    exchange = service.reserve(http)
    prompt, settings = await service.in_threadpool(_read, service, await service.read_json(http))
    shows_images = await service.in_threadpool(needs_vision, prompt)
    if (settings.images or shows_images) and not service.llm.plan.vision:
        raise UsageError("This server has not loaded a vision tower. Send only text.")
    request = ChatRequest(
        prompts=[prompt], settings=settings, n=1, is_text_completion=False, echo=False, ignored=[]
    )
    await service.submit(http, exchange, request)
    return event_stream(_events(service, exchange))


async def _events(service: Service, exchange: RequestStream) -> AsyncIterator[str]:
    try:
        async for _, event in exchange.events(progress=True):
            if isinstance(event, End):  # With log-probabilities it is large.
                service.workers.load.values = exchange.logprobs
                yield await service.in_threadpool(_written, event, kind="text")
            else:
                yield _written(event)
    except HttpError as error:
        if exchange.ended and error.status != 503:  # Its own fault, which its record reports.
            yield _written(End(exchange.ended[0], None))
        elif error.status == 400:
            yield sse(write_error(UsageError(str(error), code=error.code)))
        elif error.code == "shutting_down":
            yield sse(write_error(RunError("The model was stopped during this answer. Ask again.")))
        else:
            yield sse(write_error(lack_of_memory(error) or DeviceError(*error.args)))


def _written(event: Event | None) -> str:
    return sse(write_event(event))


def _read(service: Service, body: Object) -> tuple[Prompt, Settings]:
    """The client's settings lie over the server's defaults."""
    prompt, given = body.get("prompt"), body.get("settings")
    if not (isinstance(prompt, str | list) and isinstance(given, dict)):
        raise UsageError("This route takes a prompt and settings, as `xrun chat` sends them.")
    if unknown := sorted(given.keys() - declared(Settings).keys()):
        raise UsageError(f"This server has no setting {unknown[0][:40]!r}. Upgrade its xrun.")
    check_limits(given | {"response_format": given.get("schema")})
    fetch = service.defaults.fetch_images
    changes: dict[str, Any] = dict.fromkeys(_FOR_TURNS) if given.get("raw") else {}
    match prompt:
        case [{"role": "system" | "developer"}, *_]:
            changes["system"] = None
    changes |= given | {"fetch_images": fetch}
    if (images := given.get("images")) is not None:
        if not (isinstance(images, list) and images and all(isinstance(x, str) for x in images)):
            raise UsageError("images must be a list of data: URLs.", param="images")
        (message,) = service.with_images_read([{"content": list(map(image_part, images))}])
        changes["images"] = list(map(part_source, message["content"]))
    return service.with_images_read(prompt), replace(service.defaults, **changes)


def _with_own_errors(handler: Handler) -> Handler:
    """They keep their class and their flags, which OpenAI's form has no place for."""

    async def handle(service: Service, http: Request) -> Response:
        try:
            return await handler(service, http)
        except XrunError as error:
            own = error.__cause__ if error.code == OVERFLOW and error.__cause__ else error
            if isinstance(own, HttpError) or not isinstance(own, XrunError):
                raise
            body = {"error": {"message": str(own), "xrun": write_error(own)["failure"]}}
            return json_response(body, 400 if isinstance(own, UsageError) else 500)

    return handle


ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", f"{PREFIX}model"): _with_own_errors(_model),
    ("POST", f"{PREFIX}count"): _with_own_errors(_count),
    ("POST", f"{PREFIX}check"): _with_own_errors(_check),
    ("POST", f"{PREFIX}answer"): _with_own_errors(_answer),
}
