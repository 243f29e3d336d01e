"""One HTTP request's answers: the engine's thread gives their events, and a route awaits them."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Lock
from time import monotonic

from xrun.answer.answer import Prepared
from xrun.answer.completion import Completion
from xrun.answer.events import End, Event, PromptProgress, Sink
from xrun.openai.request import ChatRequest
from xrun.serve.errors import HttpError

KEEP_ALIVE_S = 5.0


class Exchange:
    """Made on the event loop. Closing it cancels whatever has not ended."""

    request: ChatRequest

    def __init__(self) -> None:
        self.key, self.started = secrets.token_hex(12), monotonic()
        self.places = 0  # that it holds in the server's queue
        self.reuses = True  # whether it takes from the prefix cache, and adds to it
        self.prompt_tokens: list[int] = []  # of each choice
        self.ended: dict[int, Completion] = {}  # by choice
        self._loop = asyncio.get_running_loop()
        self._events = asyncio.Queue[tuple[int, Event | HttpError]]()
        self._cancels: list[Callable[[], None]] = []
        self._lock, self._closed = Lock(), False

    def submit(
        self, prepared: Prepared, submit: Callable[[Prepared, Sink], Callable[[], None]]
    ) -> None:
        """From a worker thread, which goes on after the client has left."""
        if self._closed:
            return
        if not self.reuses:
            prepared = replace(prepared, request=replace(prepared.request, reuse=False))
        self.prompt_tokens.append(len(prepared.request.prompt))
        cancel = submit(prepared, partial(self._take, len(self.prompt_tokens) - 1))
        with self._lock:
            self._cancels.append(cancel)
        if self._closed:
            self.close()

    def close(self) -> None:
        with self._lock:
            self._closed, cancels, self._cancels = True, self._cancels, []
        for cancel in cancels:
            cancel()

    def fail(self, error: HttpError) -> None:
        """End it from the event loop, whatever the engine is doing."""
        self.close()
        self._events.put_nowait((0, error))

    async def events(self, progress: bool = False) -> AsyncIterator[tuple[int, Event | None]]:
        """Each choice's index and events, up to its `End`. It raises for an answer that failed.

        An event of None says that nothing came for a while, so the client needs a sign of life.
        """
        due = monotonic() + KEEP_ALIVE_S
        while len(self.ended) < self.places:
            index, event = await self._next(due)
            if isinstance(event, HttpError):
                raise event
            if isinstance(event, PromptProgress) and not progress:
                continue
            if isinstance(event, End):
                self.ended[index] = event.completion
                if error := event.completion.error:
                    raise HttpError(503 if event.cause else 500, error, "generation_failed")
            yield index, event
            due = monotonic() + KEEP_ALIVE_S

    async def completions(self) -> list[Completion]:
        async for _ in self.events():
            pass
        return [self.ended[index] for index in sorted(self.ended)]

    async def _next(self, due: float) -> tuple[int, Event | HttpError | None]:
        with suppress(TimeoutError):
            async with asyncio.timeout(due - monotonic()):
                return await self._events.get()
        return 0, None

    def _take(self, index: int, event: Event) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))
