"""What every route shares: the model, the queue's limit, and the way from a body to its answers."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import Request

from xrun.errors import TooLongError, UsageError
from xrun.fields import Object
from xrun.images.parts import has_images
from xrun.io.json_input import parse_json
from xrun.io.text import decode_text
from xrun.openai.request import ChatRequest, read_body
from xrun.serve.errors import OVERFLOW, HttpError, overflow
from xrun.serve.exchange import Exchange
from xrun.serve.limits import check_limits, with_images_read
from xrun.serve.metrics import Metrics
from xrun.serve.options import ServerOptions
from xrun.serve.stepper import Stepper
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM

T = TypeVar("T")
_WORKERS = 16  # Most of them would only ever wait for an image's URL.


class Service:
    def __init__(self, llm: "LLM", defaults: Settings, options: ServerOptions) -> None:
        self.llm, self.defaults, self.options = llm, defaults, options
        self.names = list(options.served_model_name or [llm.options.model])
        self.metrics, self.stepper = Metrics(self.names[0]), Stepper(llm)
        self.open_answers, self.last_used = 0, monotonic()
        self.exchanges: set[Exchange] = set()
        self.draining = False
        self._workers = ThreadPoolExecutor(_WORKERS, "xrun-prepare")

    @property
    def is_well(self) -> bool:
        return not (self.stepper.fault or self.draining)

    def refusal(self) -> HttpError:
        """Why a server that is not well gives no answer."""
        if fault := self.stepper.fault:
            return HttpError(503, f"The engine has failed: {fault}", "engine_failed")
        return HttpError(503, "The server is shutting down. Ask again later.", "shutting_down")

    async def aside(self, work: Callable[..., T], *arguments: Any) -> T:
        """Run parsing or tokenizing off the event loop, which must go on answering."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, work, *arguments)
        except UsageError as error:
            if isinstance(error, TooLongError) or error.code == OVERFLOW:
                raise overflow(error, self.llm.plan.max_model_len) from error
            raise

    async def read_json(self, http: Request) -> dict[str, Any]:
        body = await self.aside(_parse, await http.body())
        name = body.get("model")
        if self.options.served_model_name and name and name not in self.names:
            served = f"This server has only the model {', '.join(self.names)}. Ask for that."
            raise HttpError(404, served, "model_not_found", "model")
        return body

    def read_request(self, body: Object, continues: bool = False) -> ChatRequest:
        """From one of OpenAI's bodies, which other dialects are translated into. Call it aside."""
        check_limits(body)
        body, context = dict(body), self.llm.plan.max_model_len
        for key in ("max_tokens", "max_completion_tokens"):
            if isinstance(limit := body.get(key), int | float) and not 0 <= limit <= context:
                body[key] = context if limit > 0 or limit == -1 else limit
        if has_images(messages := body.get("messages")):
            if self.llm.plan.takes_images and not self.llm.plan.vision:
                raise UsageError("This server has left the vision tower on disk. Send only text.")
            folder = self.options.allowed_local_media_path
            body["messages"] = with_images_read(messages, self.defaults.fetch_images, folder)
        return read_body(body, self.defaults, continues)

    async def start(self, http: Request, body: Object, continues: bool = False) -> Exchange:
        """Every fault that can be known beforehand is raised here, before any header is sent."""
        exchange = self.reserve(http)
        await self.submit(exchange, await self.aside(self.read_request, body, continues))
        return exchange

    def reserve(self, http: Request) -> Exchange:
        """A place in the queue, until the response has ended or the client has left."""
        if not self.is_well:
            raise self.refusal()
        exchange = http.state.exchange = Exchange()
        self.exchanges.add(exchange)
        http.state.cleanup.callback(self._release, exchange)
        self._hold(exchange, 1)
        return exchange

    async def submit(self, exchange: Exchange, request: ChatRequest) -> None:
        exchange.request = request
        self._hold(exchange, len(request.prompts) * request.n)

        def prepare_and_submit() -> None:
            for prepared in [self.llm.prepare(*choice) for choice in request.choices()]:
                if self.stepper.fault:  # The model would load again.
                    raise self.refusal()
                exchange.submit(prepared, self.stepper.submit)

        await self.aside(prepare_and_submit)

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self.stepper.stop()

    def _hold(self, exchange: Exchange, places: int) -> None:
        most = self.options.max_open_requests
        if places > most:
            raise UsageError(f"This server takes {most} answers at once. Ask for fewer.", param="n")
        if self.open_answers + places - exchange.places > most:
            message = f"The server has {most} open answers, which is its limit. Ask again later."
            raise HttpError(429, message, "queue_full")
        self.open_answers += places - exchange.places
        exchange.places = places

    def _release(self, exchange: Exchange) -> None:
        exchange.close()
        self.exchanges.remove(exchange)
        self.open_answers, self.last_used = self.open_answers - exchange.places, monotonic()
        self.metrics.count(exchange)


def _parse(data: bytes) -> dict[str, Any]:
    body = parse_json(decode_text(data, "The body", limit=None), "The body")
    if not isinstance(body, dict):
        raise UsageError('The body must be a JSON object, such as {"prompt": "Hello"}.')
    return body
