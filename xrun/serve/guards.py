"""What stands between a connection and the routes."""

import asyncio
import hmac
import ipaddress
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from xrun.errors import XrunError
from xrun.serve.bodies import BodyReader
from xrun.serve.connections import most_connections
from xrun.serve.errors import HttpError, as_http
from xrun.serve.options import ServerOptions
from xrun.serve.service import Service

Log = Callable[[str], None]
_SPARE_CONNECTIONS = 256


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host.strip("[]"))
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return host == "localhost" or host.endswith(".localhost")


class BrowserGuard:
    """Keeps web pages out. One that rebinds its name to loopback still sends that name as Host."""

    def __init__(self, app: ASGIApp, options: ServerOptions, local: bool) -> None:
        self._app, self._local = app, local
        self._origins = {each.rstrip("/") for each in options.allowed_origins or ()}
        self._hosts = {each.lower() for each in (options.host, *(options.allowed_hosts or ()))}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = Headers(scope=scope), self._app
        host, origin = re.sub(r":\d*$", "", headers.get("host", "").lower()), headers.get("origin")
        if self._local and host and not (is_loopback(host) or host in self._hosts):
            message = "This Host is foreign. Use localhost, or start with --allowed-hosts NAME."
            app = HttpError(403, message, "foreign_host").response(scope["path"])
        elif origin is not None and not self._origins & {origin, "*"}:
            message = "Web pages may not call this server. Start it with --allowed-origins ORIGIN."
            app = HttpError(403, message, "foreign_origin").response(scope["path"])
        await app(scope, receive, send)


class RequestGuard:
    """Checks the key, reads the body, and runs the route for as long as its client stays."""

    def __init__(
        self, app: ASGIApp, service: Service, log: Log, report: Callable[[Exception], None]
    ) -> None:
        self._app, self._log, self._report = app, log, report
        self._key, self._workers = service.options.api_key, service.workers
        self._bodies = BodyReader()
        # A connection with a whole request never gives way, so some must be left for /health.
        connections = most_connections(service.options.max_open_requests)
        self._places = connections - min(connections // 4, _SPARE_CONNECTIONS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = 0, monotonic()

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        with ExitStack() as cleanup:
            # A copy, since an idle connection keeps its last scope.
            scope = {**scope, "state": {"cleanup": cleanup, "exchange": None}}
            try:
                self._require_key(scope)
                body = await self._bodies.read(scope, receive, cleanup)
                if body is not None:
                    with self._place(scope), self._workers.serving():
                        await self._run(scope, body, receive, noting)
            except Exception as error:
                if not isinstance(error, XrunError):
                    self._report(error)
                if not status:
                    await as_http(error).response(scope["path"])(scope, receive, noting)
                traceback.clear_frames(error.__traceback__)  # They hold the body, in a cycle.
        if scope["method"] == "POST":
            self._log(_line(scope, status, monotonic() - started))

    def _require_key(self, scope: Scope) -> None:
        if self._key is None or scope["path"] == "/health":
            return
        headers, key = Headers(scope=scope), self._key.strip().encode()
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if not any(hmac.compare_digest(x.strip().encode("latin-1"), key) for x in offered):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY."
            raise HttpError(401, message, "invalid_api_key")

    @contextmanager
    def _place(self, scope: Scope) -> Iterator[None]:
        if self._places <= 0 and scope["method"] == "POST":
            message = "The server has too many open requests. Ask again later."
            raise HttpError(429, message, "queue_full")
        self._places -= 1
        try:
            yield
        finally:
            self._places += 1

    async def _run(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread = asyncio.Queue[Message]()
        unread.put_nowait({"type": "http.request", "body": body})
        route = asyncio.ensure_future(self._app(scope, unread.get, send))
        # After the body, the only message left is that the client has gone or has its answer.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            route.cancel()
            gone.cancel()
        await asyncio.wait([route])
        if not route.cancelled():
            route.result()


def _line(scope: Scope, status: int, seconds: float) -> str:
    """Nothing in it is the client's text."""
    path = scope["path"] if "endpoint" in scope else "(no route)"
    line = f"POST {path} {status or 'unanswered'} in {seconds:.2f} s"
    if not ((exchange := scope["state"]["exchange"]) and exchange.prompt_tokens):
        return line
    ended = [each.usage for each in exchange.ended.values()]
    if len(ended) < exchange.places:
        return f"{line}: cancelled"
    read, cached = sum(x.prompt_tokens for x in ended), sum(x.cached_tokens for x in ended)
    written = sum(each.completion_tokens for each in ended)
    return f"{line}: {read} tokens in ({cached} cached), {written} out"
