"""Connections: how many there may be, and how long one may keep the server waiting."""

import asyncio
import resource
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

HEADERS_S = 20.0  # for a request's headers, from connecting or from their first byte
IDLE_S = 120  # Longer than clients keep idle connections, so none is closed as it is reused.
UNREAD_S = 60.0  # for a client to read some of a response that no longer fits in the socket
_SWEEP_S = 0.5
_SPARE_CONNECTIONS = 1024  # connections allowed beyond one for each open request
_OWN_FILES = 256  # for the weights, the driver and child processes
_READ_BYTES = 2**15  # A small read keeps one connection from holding up the event loop.


def raise_file_limit(open_requests: int) -> None:
    """Raise the limit on open files: 1,024 is too low for the default --max-open-requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A request has its connection, and under a grammar also a socket to a child process.
    wanted = 2 * open_requests + _SPARE_CONNECTIONS + _OWN_FILES
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted, hard)), hard))


def most_connections(open_requests: int) -> int:
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(open_requests + _SPARE_CONNECTIONS, files - min(_OWN_FILES, files // 2))


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """Adds the deadlines that uvicorn lacks: for headers, and for a client that stops reading.

    The deadline for a request's body is in bodies.py, which can answer with a 408.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.last_active = monotonic()
        self._due, self._is_idle = self.last_active + HEADERS_S, False
        self._unsent, self._last_sent = 0, self.last_active
        self._buffer = bytearray()

    @property
    def waits_for_client(self) -> bool:
        """Whether the client is idle, is still sending its request, or is not reading."""
        is_sending = self.conn.their_state is h11.SEND_BODY
        return not self._has_request or is_sending or self._is_unread(_SWEEP_S)

    def sweep(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent or not unsent:
            self._last_sent = monotonic()
        self._unsent = unsent
        is_late = not (self._has_request or unsent) and monotonic() > self._due
        # A client on a Unix socket is the user's own, and may be paused by a pager for any time.
        is_shared = self.transport.get_extra_info("socket").family != socket.AF_UNIX
        if is_late or (is_shared and self._is_unread(UNREAD_S)):
            self.transport.abort()

    def get_buffer(self, sizehint: int) -> bytearray:
        self._buffer = bytearray(_READ_BYTES)
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, self._buffer = bytes(self._buffer[:nbytes]), bytearray()
        self.last_active = monotonic()
        if self._is_idle:
            self._due, self._is_idle = self.last_active + HEADERS_S, False
        self.data_received(data)

    def on_response_complete(self) -> None:
        self.last_active = monotonic()
        self._due, self._is_idle = self.last_active + IDLE_S, True
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._last_sent = monotonic()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn cancels its idle timer only at a clean close, and the timer holds the connection.
        super().connection_lost(None)
        # The last request and the connection refer to each other.
        self.cycle = None  # type: ignore[assignment]

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_unread(self, seconds: float) -> bool:
        return self._unsent > 0 and monotonic() > self._last_sent + seconds


class Acceptor:
    """Limits open connections. asyncio would accept until it ran out of file descriptors."""

    def __init__(self, connect: Callable[[], Connection], opened: object, most: int) -> None:
        """`opened` is uvicorn's set of open connections."""
        self._connect, self._most = connect, most
        self._opened = cast("Collection[Connection]", opened)

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        await asyncio.gather(self._accept(listener), self._sweep())

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # The client has left, or the system is short of files or memory.
                await asyncio.sleep(0.05)
                continue
            with suppress(OSError):  # A Unix socket has no such option.
                # Without it, a response's body waits for the client to acknowledge the headers.
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            await self._make_room()
            await loop.connect_accepted_socket(self._connect, client)

    async def _make_room(self) -> None:
        """Of the connections that wait for their clients, close the one silent for longest."""
        while len(self._opened) >= self._most:
            waiting = [each for each in self._opened if each.waits_for_client]
            if waiting:
                min(waiting, key=lambda each: each.last_active).transport.abort()
            await asyncio.sleep(0 if waiting else 0.05)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_S)
            for each in list(self._opened):
                each.sweep()
