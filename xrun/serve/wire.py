"""Bodies and server-sent events as bytes."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from starlette.responses import Response, StreamingResponse

_ITEMS_AT_ONCE = 32
PIECE_BYTES = 2**16


def _compact(value: object) -> str:
    """As ASCII, since some clients also split a stream at U+2028, and others guess a charset."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False, default=list)


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_compact(value), status, headers, "application/json")


class Repeated(Sequence[Any]):
    """A long list that a response has many times, so its JSON is made once."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items
        self._parts: list[str] = []

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def parts(self) -> list[str]:
        if not self._parts:  # Not a cached_property, whose lock all instances share in 3.11.
            self._parts = list(_parts(self._items))
        return self._parts


def json_pieces(value: object) -> Iterator[str]:
    """The JSON in pieces, so that a large value holds neither the GIL nor its whole text.

    An iterator is written as a list. Each piece but the last has at least PIECE_BYTES.
    """
    parts, size = [], 0
    for part in _parts(value):
        parts.append(part)
        size += len(part)
        if size >= PIECE_BYTES:
            yield "".join(parts)
            parts, size = [], 0
    yield "".join(parts)


def _parts(value: object) -> Iterator[str]:
    if isinstance(value, Repeated):
        yield from value.parts()
    elif isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield f"{',' if number else '{'}{_compact(str(key))}:"
            yield from _parts(item)
        yield "}"
    elif isinstance(value, Iterator):  # Its items may be large.
        yield "["
        for number, item in enumerate(value):
            yield "," if number else ""
            yield from _parts(item)
        yield "]"
    elif isinstance(value, Sequence) and not isinstance(value, str) and len(value) > _ITEMS_AT_ONCE:
        items, opening = iter(value), "["
        while batch := list(islice(items, _ITEMS_AT_ONCE)):
            yield opening + _compact(batch)[1:-1]
            opening = ","
        yield "]"
    else:
        yield _compact(value)


def sse(data: object, event: str | None = None) -> str:
    return f"event: {event}\n" * bool(event) + f"data: {_compact(data)}\n\n"


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # The latter is for nginx.
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
