"""The route table, inside its guards."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from xrun.serve import completions, dialects, native, queries
from xrun.serve.errors import HttpError
from xrun.serve.guards import BrowserGuard, Log, RequestGuard
from xrun.serve.service import Service

ROUTES: dict[tuple[str, str], Callable[[Service, Request], Awaitable[Response]]] = {
    ("POST", "/v1/chat/completions"): completions.chat_completions,
    ("POST", "/v1/completions"): completions.completions,
    ("POST", "/v1/responses"): dialects.responses,
    ("POST", "/v1/messages"): dialects.messages,
    ("POST", "/v1/messages/count_tokens"): dialects.count_tokens,
    ("GET", "/v1/models"): queries.models,
    ("GET", "/v1/models/{name:path}"): queries.model,
    ("POST", "/tokenize"): queries.tokenize,
    ("POST", "/detokenize"): queries.detokenize,
    ("GET", "/tokenizer_info"): queries.tokenizer_info,
    ("GET", "/health"): queries.health,
    ("GET", "/metrics"): queries.metrics,
}


def make_app(
    service: Service, local: bool, log: Log, report: Callable[[Exception], None]
) -> ASGIApp:
    """`local` says that it listens on loopback. `report` gets what should never be raised."""
    options = service.options
    routes = [
        Route(path, partial(handler, service), methods=[method])
        for (method, path), handler in (ROUTES | native.ROUTES).items()
    ]
    app: ASGIApp = RequestGuard(
        Router(routes, redirect_slashes=False, default=_no_route), service, log, report
    )
    if origins := [each.rstrip("/") for each in options.allowed_origins or ()]:
        # Outside the key's guard, since a browser asks leave without the key.
        app = CORSMiddleware(app, origins, allow_methods=["*"], allow_headers=["*"])
    return BrowserGuard(app, options, local)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    known = ", ".join(path for _, path in ROUTES if "{" not in path)
    raise HttpError(404, f"There is no such route. The routes are {known}.", "not_found")
