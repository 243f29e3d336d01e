"""A server's life: listening, serving, and draining at a signal or a fault."""

import asyncio
import errno
import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic

import uvicorn
from starlette.types import ASGIApp

from xrun.errors import RunError, UsageError, XrunError, first_line
from xrun.serve.connections import IDLE_S, Acceptor, Connection, most_connections
from xrun.serve.service import Service

_TICK_S = 0.05
_RED_S = 2.0  # for which /health shows a fault before the process ends
_FAREWELL_S = 2  # for clients to read their last events
_COLLECT_S = 2.0
_BACKLOG = 2048
_SWITCH_S = 0.001  # for which a thread that computes may keep the GIL from one that wants it


def listen(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use costs no wait."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found)  # IPv4, where a name has both
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        taken = getattr(error, "errno", 0) in (errno.EADDRINUSE, errno.EACCES)
        fix = "Choose another --port." if taken else "Give --host an address of this machine."
        cause = (getattr(error, "strerror", "") or first_line(error)).partition(" (")[0]
        raise UsageError(f"Cannot listen on {host} port {port}: {cause}.\n{fix}") from error


async def _collect_cycles() -> None:
    """A hang-up leaves reference cycles that hold its whole request. Python collects by the count
    of objects and not by their bytes, so it would let thousands of those pile up."""
    gc.collect()
    gc.freeze()  # The imports and the model: without them a collection takes milliseconds.
    try:
        while True:
            await asyncio.sleep(_COLLECT_S)
            gc.collect()
    finally:
        gc.unfreeze()


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """It would stop listening at once, and a supervisor could not tell a drain from a death."""
        yield


class Server:
    def __init__(self, service: Service, app: ASGIApp, listener: socket.socket) -> None:
        self._service, self._listener = service, listener
        self.signals: list[int] = []
        self._collecting: asyncio.Task[None] | None = None  # asyncio holds tasks weakly
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=IDLE_S,
            timeout_graceful_shutdown=_FAREWELL_S,
        )
        self._http = _Uvicorn(config)
        state, most = self._http.server_state, most_connections(service.options.max_open_requests)
        self._acceptor = Acceptor(partial(Connection, config, state, {}), state.connections, most)

    def stop(self, number: int = signal.SIGTERM) -> None:
        """The first call lets open answers end, and a second one cuts them."""
        self.signals.append(number)

    def run(self, is_done: Callable[[], bool] = lambda: False) -> None:
        """Until it is stopped or `is_done`. It raises the fault that ended the engine."""
        asyncio.run(self._serve(is_done))
        if fault := self._service.stepper.fault:
            cause = fault if isinstance(fault, XrunError) else repr(fault)
            raise RunError(str(cause)) from fault
        self._service.close()

    async def _serve(self, is_done: Callable[[], bool]) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        if threading.current_thread() is threading.main_thread():
            # Signals, the collector and the GIL are the whole process's.
            sys.setswitchinterval(_SWITCH_S)
            self._collecting = asyncio.create_task(_collect_cycles())
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    loop.add_signal_handler(number, self.stop, number)
        serving = asyncio.create_task(self._http.serve(sockets=[]))
        accepting = asyncio.create_task(self._acceptor.run(self._listener))
        while not (self.signals or service.stepper.fault or is_done()):
            if serving.done() or accepting.done():
                break
            await asyncio.sleep(_TICK_S)
        service.draining = True
        deadline = monotonic() + service.options.shutdown_timeout
        while service.open_answers and monotonic() < deadline and len(self.signals) < 2:
            if service.stepper.fault:
                break
            await asyncio.sleep(_TICK_S)
        fault = service.stepper.fault
        for exchange in list(service.exchanges):
            exchange.fail(service.refusal())
        await asyncio.sleep(_RED_S if fault else 0)
        accepting.cancel()
        with suppress(asyncio.CancelledError):
            await accepting
        self._listener.close()
        self._http.should_exit = True
        await serving
