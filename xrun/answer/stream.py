"""The Python API's stream of one answer. Iterating over it steps the engine."""

import sys
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Self

from xrun.answer.answer import Answer, Prepared
from xrun.answer.completion import Completion, Message, assistant_message
from xrun.answer.events import End, Event, Reasoning, Text, TokenLogprobs, ToolCall
from xrun.answer.reasoning import Piece
from xrun.errors import RunError

if TYPE_CHECKING:
    from xrun.engine.loop import Loop


class Stream:
    """An iterator over the pieces of one answer. Closing or dropping it frees its slot."""

    _closed = True  # so that `__del__` has nothing to cancel if `submit` raises

    def __init__(self, loop: "Loop", prepared: Prepared) -> None:
        self._loop = loop
        # The loop refers to this queue and not to the stream, so a dropped stream is collected.
        self._events = deque[Event]()
        self._answer = Answer(prepared, partial(_enqueue, self._events))
        self._request_id = loop.submit(prepared.request, self._answer.take)
        self._closed = False

    @property
    def text(self) -> str:
        """The answer so far."""
        return self._answer.text

    @property
    def reasoning(self) -> str | None:
        """The reasoning so far, or None if there is none."""
        return self._answer.reasoning

    @property
    def message(self) -> Message:
        """The answer so far, as the next message of its conversation."""
        return assistant_message(self.text, self.reasoning, self._answer.tool_calls)

    @property
    def completion(self) -> Completion | None:
        """The finished answer. None while it runs, and for a stream that was closed early."""
        return self._answer.completion

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if not piece.is_reasoning)

    def prefill(self) -> Iterator[tuple[int, int]]:
        """Run the prefill. After each step, yield the prompt tokens done and their total."""
        done, total = self._answer.progress
        while done < total and self._is_running:
            self.advance()
            done, total = self._answer.progress
            yield done, total

    def pieces(self) -> Iterator[Piece]:
        """The reasoning as well as the answer. Iterating the stream itself gives the answer."""
        for event in self.events():
            if not isinstance(event, ToolCall):
                yield Piece(event.text, isinstance(event, Reasoning))

    def events(self) -> Iterator[Reasoning | Text | ToolCall]:
        """The reasoning and the answer text, and each tool call as soon as it is complete."""
        cause = None
        while self._is_running or self._events:
            if not self._events:
                self.advance()
                continue
            event = self._events.popleft()
            if isinstance(event, Reasoning | Text | ToolCall):
                yield event
            elif isinstance(event, End):
                cause = event.cause
        if self.completion and self.completion.error:
            raise RunError(self._answer.error or self.completion.error) from cause

    def wait(self) -> Completion:
        """Run to the end. A fault in this answer is reported in its `error`, and not raised."""
        while self._is_running:
            self.advance()
        if self.completion is None:
            raise ValueError("The stream was closed before its answer ended.")
        return self.completion

    def advance(self) -> None:
        """Run one step of the engine, for every open stream, unless this one has ended."""
        try:
            if self._is_running:
                self._loop.step()
        except BaseException as error:
            if self._events and getattr(self._events[-1], "cause", None) is error:
                # The caller gets the exception itself, so do not also report it as a completion.
                self._events.pop()
                self._answer.completion = None
            self.close()
            raise

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.cancel(self._request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if sys and not sys.is_finalizing():  # At exit, the loop's modules may be gone.
            self.close()

    @property
    def _is_running(self) -> bool:
        return not (self.completion or self._closed)


def _enqueue(events: deque[Event], event: Event) -> None:
    """Log-probabilities are not queued, since the completion stores them in far less memory."""
    if not isinstance(event, TokenLogprobs):
        events.append(event)
