"""Recent responses and their items, in memory, for `previous_response_id` and item references."""

import json
from collections import OrderedDict
from collections.abc import Callable, Iterable
from threading import Lock
from typing import NamedTuple

from xrun.errors import UsageError
from xrun.fields import Object
from xrun.openai.reading import Fields

MOST_BYTES, MOST_ENTRIES = 256 * 2**20, 65536
# A few ids can stand for any amount of text, so one request may recall only so much.
MOST_RECALLED_BYTES = 32 * 2**20
_GONE = (
    "is not stored here. The server keeps recent responses in memory until it stops, and none "
    "that had store false.\nSend the whole history as input, with store false."
)


class Turn(NamedTuple):
    items: list[Fields]  # the whole history, with no reference left
    keep: Callable[[Object], None]  # stores the response to it


class _Entry(NamedTuple):
    """A response's input and output, or one item."""

    lines: bytes  # JSON Lines, whose size is known exactly
    previous: str | None = None  # the response that holds the history before these


class ResponseStore:
    """Threads share it. What was used least recently goes first."""

    def __init__(self) -> None:
        self._entries, self._size, self._lock = OrderedDict[str, _Entry](), 0, Lock()

    def begin(self, given: Object) -> Turn:
        body, recall = Fields(given), _Recall(self)
        previous = body.get("previous_response_id", str) or None
        earlier = recall.response(body) if previous else []
        if isinstance(body.get("input"), str):
            own = [Fields({"role": "user", "content": body.get("input")})]
        else:
            if not previous or body.get("input") is not None:
                body.need("input", str, list)
            own = [recall.item(x) if _is_reference(x) else x for x in body.each("input")]
        if body.get("store", bool) is False:
            return Turn(earlier + own, lambda response: None)
        asked = _lines(each.values for each in own)
        return Turn(earlier + own, lambda response: self._keep(response, asked, previous))

    def get(self, key: str) -> _Entry | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _keep(self, response: Object, asked: bytes, previous: str | None) -> None:
        """Each item is an entry too, so that a reference to it does not keep a whole input."""
        items = {item["id"]: _Entry(_lines([item])) for item in response["output"]}
        whole = _Entry(b"".join([asked, *(each.lines for each in items.values())]), previous)
        with self._lock:
            for key, entry in {response["id"]: whole, **items}.items():
                if key not in self._entries:
                    self._entries[key] = entry
                    self._size += len(entry.lines)
            while self._size > MOST_BYTES or len(self._entries) > MOST_ENTRIES:
                self._size -= len(self._entries.popitem(last=False)[1].lines)


class _Recall:
    """What one request takes from the store."""

    def __init__(self, store: ResponseStore) -> None:
        self._store, self._room = store, MOST_RECALLED_BYTES

    def response(self, body: Fields) -> list[Fields]:
        field = "previous_response_id"
        key, chain = body.get(field), []
        if not key.startswith("resp_"):
            raise body.refusal(field, "must be the id of a response, which starts with resp_.")
        while key:
            chain.append(self._take(key, body, field, "previous_response_not_found"))
            key = chain[-1].previous
        lines = (line for entry in reversed(chain) for line in entry.lines.splitlines())
        return [Fields(json.loads(line), field) for line in lines]

    def item(self, reference: Fields) -> Fields:
        if (key := reference.need("id", str)).startswith("resp_"):
            raise reference.refusal("id", "names a response. Give it as previous_response_id.")
        return Fields(json.loads(self._take(key, reference, "id", "item_not_found").lines))

    def _take(self, key: str, owner: Fields, field: str, code: str) -> _Entry:
        if (entry := self._store.get(key)) is None:
            raise owner.refusal(field, f"{owner.get(field)[:60]!r} {_GONE}", code)
        self._room -= len(entry.lines)
        if self._room < 0:
            raise UsageError(
                f"The stored history is beyond this server's limit of "
                f"{MOST_RECALLED_BYTES // 2**20} MiB for a request. Send a shorter one.",
                param=owner.path(field),
                code="limit_exceeded",
            )
        return entry


def _is_reference(item: Fields) -> bool:
    """Its type is optional."""
    if item.get("type") is None:
        return item.get("id") is not None and item.get("role") is None
    return bool(item.get("type") == "item_reference")


def _lines(items: Iterable[Object]) -> bytes:
    return "".join(json.dumps(item, separators=(",", ":")) + "\n" for item in items).encode()
