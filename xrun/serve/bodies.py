"""Request bodies: read within a deadline and a shared budget of memory, and parsed as JSON."""

import asyncio
from collections import deque
from contextlib import ExitStack, suppress
from time import monotonic
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope

from xrun.errors import UsageError
from xrun.io.json_input import MAX_JSON_BYTES, parse_json
from xrun.serve.errors import HttpError

# A body competes only with those of its own size class. A small one needs no budget.
SMALL_BYTES, MEDIUM_BYTES = 2**16, 2**20
BUDGET_BYTES = 4 * MAX_JSON_BYTES  # of each other class
# A parsed value takes up to 100 bytes, and the parser holds the GIL. A million token ids fit.
MOST_VALUES = 1_200_000
# The seconds that a body may be silent for, and the bytes that it must bring each second.
USUAL_PACE = 30.0, 2**12
CONTENDED_PACE = 5.0, 2**16  # while another body waits for its share of the budget
_TICK_S = 0.5
_SLICE_BYTES = 2**16


def size_class(size: int) -> int:
    """0 for a small body, 1 for a medium one and 2 for a large one."""
    return (size > SMALL_BYTES) + (size > MEDIUM_BYTES)


class Budget:
    """A semaphore that is taken in amounts, in the order of arrival."""

    def __init__(self, total: int) -> None:
        self.free = total
        self._waiting = deque[tuple[int, asyncio.Event]]()

    @property
    def is_contended(self) -> bool:
        return bool(self._waiting)

    async def hold(self, amount: int, cleanup: ExitStack) -> None:
        """Wait for the amount, which `cleanup` gives back."""
        self._waiting.append(entry := (amount, asyncio.Event()))
        try:
            self._wake_first()
            await entry[1].wait()
            self.free -= amount
            cleanup.callback(self._give_back, amount)
        finally:
            self._waiting.remove(entry)
            self._wake_first()

    def _give_back(self, amount: int) -> None:
        self.free += amount
        self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting and self._waiting[0][0] <= self.free:
            self._waiting[0][1].set()


class BodyReader:
    def __init__(self) -> None:
        self._medium, self._large = Budget(BUDGET_BYTES), Budget(BUDGET_BYTES)

    async def read(self, scope: Scope, receive: Receive, cleanup: ExitStack) -> bytes | None:
        """None if the client left first. The body counts against its budget until `cleanup`."""
        headers, body = Headers(scope=scope), bytearray()
        length = int(headers.get("content-length", 0))
        _refuse_too_large(length)
        # The start of a body is free, so that a client which sends no more holds nothing.
        stages: list[tuple[Budget | None, int]] = [(None, SMALL_BYTES)]
        if "transfer-encoding" in headers:  # Its length is not known.
            stages += [(self._medium, MEDIUM_BYTES), (self._large, MAX_JSON_BYTES)]
        else:
            stages += [(self._large if length > MEDIUM_BYTES else self._medium, length)]
        for budget, most in stages:
            if budget:
                await budget.hold(most, cleanup)
            deadline = _Deadline(budget)
            while len(body) <= most:
                message = await deadline.receive(receive)
                if message["type"] != "http.request":
                    return None
                body += message["body"]
                _refuse_too_large(len(body))
                if not message.get("more_body"):
                    return bytes(body)
        raise AssertionError("The body is longer than its Content-Length.")


class _Deadline:
    """Each byte earns a body a little more time, so a trickle runs out of it as silence does."""

    def __init__(self, budget: Budget | None) -> None:
        self._budget = budget
        self._due = {pace: monotonic() + pace[0] for pace in (USUAL_PACE, CONTENDED_PACE)}

    async def receive(self, receive: Receive) -> Message:
        while monotonic() < self._due[self._pace]:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    message = await receive()
                self._earn(len(message.get("body", b"")))
                return message
        raise HttpError(408, "The body took too long to arrive. Send it again.", "body_timeout")

    @property
    def _pace(self) -> tuple[float, int]:
        return CONTENDED_PACE if self._budget and self._budget.is_contended else USUAL_PACE

    def _earn(self, size: int) -> None:
        for (silence_s, rate), due in self._due.items():
            now = monotonic()
            self._due[silence_s, rate] = min(due + size / rate, now + silence_s)


def _refuse_too_large(size: int) -> None:
    if size > MAX_JSON_BYTES:
        limit = f"The body is larger than the limit of {MAX_JSON_BYTES // 2**20} MiB. Send less."
        raise HttpError(413, limit, "body_too_large")


def count_values(data: bytes) -> int:
    """About how many keys and values the JSON has, without parsing it. It refuses too many."""
    count, in_string, escape = 0, 0, b""
    for start in range(0, len(data), _SLICE_BYTES):
        text = escape + data[start : start + _SLICE_BYTES]
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string = (in_string + len(parts) - 1) % 2
        count += sum(map(outside.count, b",:[{"))
        if count > MOST_VALUES:
            limit = f"The body is beyond this server's limit of {MOST_VALUES:,} JSON values."
            raise UsageError(f"{limit} Send less.", code="limit_exceeded")
    return count


def parse_body(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"The body is not UTF-8: line {line} has the byte 0x{error.object[error.start]:02X}. "
            "Send JSON as UTF-8."
        ) from None
    body = parse_json(text, "The body")
    if not isinstance(body, dict):
        raise UsageError('The body must be a JSON object, such as {"prompt": "Hello"}.')
    return body
