"""What every route shares: the model, the queue's limit, and the way from a body to its answers."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from xrun.answer.answer import Prepared
from xrun.errors import TooLongError, UsageError
from xrun.fields import Object
from xrun.prompt.images.parts import has_images, needs_vision
from xrun.prompt.messages import Prompt
from xrun.protocols.openai.request import ChatRequest, read_body
from xrun.protocols.openai.synonyms import with_own_names
from xrun.serve.bodies import MOST_VALUES, Budget, count_values, parse_body, size_class
from xrun.serve.errors import OVERFLOW, HttpError, as_http, overflow
from xrun.serve.limits import (
    LARGE_GRAMMAR_BYTES,
    MOST_GRAMMAR_BYTES,
    MOST_LOGPROBS,
    check_limits,
    may_name_images,
    too_many_logprobs,
    with_images_read,
)
from xrun.serve.metrics import Metrics
from xrun.serve.names import is_another_model
from xrun.serve.options import ServerOptions
from xrun.serve.request_stream import RequestStream
from xrun.serve.stepper import Stepper
from xrun.serve.wire import PIECE_BYTES, json_pieces
from xrun.serve.workers import Kind, Workers
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM

T = TypeVar("T")
Prepare = Callable[[int], Prepared]  # for the index of a choice


class Service:
    def __init__(
        self,
        llm: "LLM",
        defaults: Settings,
        options: ServerOptions,
        presets: Mapping[str, bool] | None = None,
    ) -> None:
        """`presets` says of each preset whether it is the one that is served."""
        self.llm, self.defaults, self.options = llm, defaults, options
        self.names = list(options.served_model_name or [llm.options.model])
        self.metrics, self.stepper = Metrics(self.names[0]), Stepper(llm)
        self.open_answers, self.last_used = 0, monotonic()
        self.exchanges: set[RequestStream] = set()
        self.draining = False
        self.workers = Workers(lambda: llm.is_busy)
        self._presets = presets or {}
        self._values = {size: Budget(2 * MOST_VALUES) for size in (1, 2)}  # of parsed bodies

    @property
    def is_well(self) -> bool:
        return not (self.stepper.fault or self.draining)

    def refusal(self) -> HttpError:
        """Why a server that is not well gives no answer."""
        if fault := self.stepper.fault:
            return HttpError(503, f"The engine has failed: {fault}", "engine_failed")
        return HttpError(503, "The server is shutting down. Ask again later.", "shutting_down")

    async def in_threadpool(
        self, work: Callable[..., T], *arguments: Any, kind: Kind | None = None
    ) -> T:
        """Run parsing or tokenizing off the event loop, which must go on answering."""
        try:
            return await self.workers.run(partial(work, *arguments), kind)
        except UsageError as error:
            if isinstance(error, TooLongError) or error.code == OVERFLOW:
                raise overflow(error, self.llm.plan.max_model_len) from error
            raise

    async def read_json(self, http: Request) -> dict[str, Any]:
        data, load = await http.body(), self.workers.load
        load.size = size_class(len(data))
        if budget := self._values.get(load.size):
            load.values = await self.in_threadpool(count_values, data)
            await budget.hold(load.values, http.state.cleanup)
        body = await self.in_threadpool(self._read_json, data)
        if not load.size and b"schema" in data:  # Checking one waits for a child process.
            load.kind = "grammar"
        if self.defaults.fetch_images and await self.in_threadpool(may_name_images, body):
            load.kind = "download"
        return body

    async def respond(self, value: object) -> Response:
        """JSON that may be large. A long one is written as its client reads it."""
        pieces = json_pieces(value)
        first = await self.in_threadpool(next, pieces, kind="text")
        if len(first) < PIECE_BYTES:
            return Response(first, media_type="application/json")
        return StreamingResponse(self.written(first, pieces), media_type="application/json")

    async def written(self, first: str, pieces: Iterator[str]) -> AsyncIterator[str]:
        """`first`, and then the pieces, each of which is made aside."""
        piece: str | None = first
        while piece is not None:
            yield piece
            piece = await self.in_threadpool(next, pieces, None, kind="text")

    def read_request(self, body: Object, is_text_completion: bool = False) -> ChatRequest:
        """From one of OpenAI's bodies, which other dialects are translated into. Call it aside."""
        body = with_own_names(body)  # The limits hold for a field under any of its names.
        check_limits(body)
        context = self.llm.plan.max_model_len
        for key in ("max_tokens", "max_completion_tokens"):
            if isinstance(limit := body.get(key), int | float) and not 0 <= limit <= context:
                body[key] = context if limit > 0 or limit == -1 else limit
        if has_images(messages := body.get("messages")):
            body["messages"] = self.with_images_read(messages)
        return read_body(body, self.defaults, is_text_completion)

    def with_images_read(self, messages: Any) -> Any:
        plan, refusal = self.llm.plan, ""
        if not plan.takes_images and not needs_vision(messages):
            return messages  # The encoder writes a note for each, and reads none.
        if plan.takes_images and not plan.vision:
            refusal = "This server has left the vision tower on disk. Send only text."
        folder = self.options.allowed_local_media_path
        return with_images_read(messages, self.defaults.fetch_images, folder, refusal)

    async def start(
        self, http: Request, body: Object, is_text_completion: bool = False
    ) -> RequestStream:
        """Every fault that can be known beforehand is raised here, before any header is sent."""
        exchange = self.reserve(http)
        await self.submit(
            http, exchange, await self.in_threadpool(self.read_request, body, is_text_completion)
        )
        return exchange

    def reserve(self, http: Request) -> RequestStream:
        """A place in the queue, until the response has ended or the client has left."""
        if not self.is_well:
            raise self.refusal()
        exchange = http.state.exchange = RequestStream()
        self.exchanges.add(exchange)
        http.state.cleanup.callback(self._release, exchange)
        self._hold(exchange, 1)
        return exchange

    async def submit(self, http: Request, exchange: RequestStream, request: ChatRequest) -> None:
        """Every prompt is checked, and the first choice begins. The others follow as slots free."""
        exchange.request = request
        self._hold(exchange, len(request.prompts) * request.n)
        kind = await self.in_threadpool(kind_of, request.prompts, request.settings)
        prepare = await self.in_threadpool(self._prepare, exchange, kind=kind)
        await self._submit_some(exchange, prepare, range(1), "text")
        if exchange.places > 1:
            following = asyncio.create_task(self._submit_others(exchange, prepare, kind))
            http.state.cleanup.callback(following.cancel)

    def close(self) -> None:
        self.workers.close()
        self.stepper.stop()

    def _read_json(self, data: bytes) -> dict[str, Any]:
        body = parse_body(data)
        if (name := body.get("model")) and name not in self.names and self._refuses(name):
            served = f"This server has only the model {', '.join(self.names)}. Ask for that."
            raise HttpError(404, served, "model_not_found", "model")
        return body

    def _refuses(self, name: object) -> bool:
        if self.options.served_model_name:
            return True
        return isinstance(name, str) and is_another_model(name, self.llm.checkpoint, self._presets)

    def _prepare(self, exchange: RequestStream) -> Prepare:
        """Each prompt's first choice now, and the others when their turn comes."""
        choices, n = list(exchange.request.choices()), exchange.request.n
        firsts, logprobs = [], 0
        for prompt, settings in choices[::n]:
            firsts.append(self.llm.prepare(prompt, settings))
            if settings.prompt_logprobs is not None:
                logprobs += len(firsts[-1].request.prompt) * (1 + settings.prompt_logprobs)
            if logprobs > MOST_LOGPROBS:
                raise too_many_logprobs()
        exchange.logprobs = logprobs
        self._hold_grammars(exchange, firsts)

        def prepare(index: int) -> Prepared:
            if index % n == 0:
                return firsts[index // n]
            prompt, settings = choices[index]  # The first choice has scored the prompt.
            prepared = self.llm.prepare(prompt, replace(settings, prompt_logprobs=None))
            was_scored = settings.prompt_logprobs is not None
            return replace(prepared, request=replace(prepared.request, follows_scoring=was_scored))

        return prepare

    async def _submit_others(self, exchange: RequestStream, prepare: Prepare, kind: Kind) -> None:
        left = range(1, exchange.places)
        try:
            while left:
                while exchange.running and self._spare_slots() < 1:
                    exchange.has_ended_one.clear()
                    await exchange.has_ended_one.wait()
                count = max(self._spare_slots(), 1)
                await self._submit_some(exchange, prepare, left[:count], kind)
                left = left[count:]
        except Exception as error:
            exchange.fail(as_http(error))

    def _spare_slots(self) -> int:
        """A request's further choices leave the last slot to the next client."""
        return self.llm.plan.max_num_seqs - 1 - sum(each.running for each in self.exchanges)

    async def _submit_some(
        self, exchange: RequestStream, prepare: Prepare, indices: range, kind: Kind
    ) -> None:
        """Together, so that they share one prefill step."""

        def prepare_and_submit() -> None:
            for prepared in list(map(prepare, indices)):
                if self.stepper.fault:  # The model would load again.
                    raise self.refusal()
                exchange.submit(prepared, self.stepper.submit)

        exchange.running += len(indices)
        await self.in_threadpool(prepare_and_submit, kind=kind)

    def _hold(self, exchange: RequestStream, places: int) -> None:
        most = self.options.max_open_requests
        if places > most:
            raise UsageError(f"This server takes {most} answers at once. Ask for fewer.", param="n")
        if self.open_answers + places - exchange.places > most:
            message = f"The server has {most} open answers, which is its limit. Ask again later."
            raise HttpError(429, message, "queue_full")
        self.open_answers += places - exchange.places
        exchange.places = places

    def _hold_grammars(self, exchange: RequestStream, prepared: list[Prepared]) -> None:
        """An open request keeps its compiled grammars, so the large ones share a budget."""
        grammars = (x for each in prepared if each.constraint for x in each.constraint.grammars)
        own = {x.sandbox: x.nbytes for x in grammars if x.nbytes > LARGE_GRAMMAR_BYTES}
        exchange.large_grammars = own  # first, so that two threads cannot both take the last room
        others = [each.large_grammars for each in self.exchanges.copy() if each is not exchange]
        held = {sandbox: size for each in others for sandbox, size in each.items()}
        adds_to_others = bool(held and own.keys() - held.keys())
        if adds_to_others and sum((held | own).values()) > MOST_GRAMMAR_BYTES:
            message = "The server has no memory for another large schema now. Ask again later."
            raise HttpError(429, message, "queue_full")

    def _release(self, exchange: RequestStream) -> None:
        exchange.close()
        self.exchanges.remove(exchange)
        self.open_answers, self.last_used = self.open_answers - exchange.places, monotonic()
        self.metrics.count(exchange)


def kind_of(prompts: list[Prompt], settings: Settings) -> Kind:
    """What preparing them may spend long on."""
    is_strict = any(tool["function"].get("strict") for tool in settings.callable_tools)
    if settings.schema is not None or settings.needs_call or is_strict:
        return "grammar"
    return "pixels" if settings.images or any(map(has_images, prompts)) else "text"
