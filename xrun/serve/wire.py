"""Bodies and server-sent events as bytes."""

import json
from collections.abc import AsyncIterator, Mapping

from starlette.responses import Response, StreamingResponse


def _compact(value: object) -> str:
    """As ASCII, since some clients also split a stream at U+2028, and others guess a charset."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_compact(value), status, headers, "application/json")


def sse(data: object, event: str | None = None) -> str:
    return f"event: {event}\n" * bool(event) + f"data: {_compact(data)}\n\n"


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The latter is for nginx.
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
