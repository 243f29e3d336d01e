"""An answer for a caller who reads it, and so steps the loop."""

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

    _closed = True  # until the loop has the request

    def __init__(self, loop: "Loop", prepared: Prepared) -> None:
        self._loop = loop
        self._events = deque[Event]()  # The loop holds these and not the stream, which may go.
        self._answer = Answer(prepared, partial(_keep, self._events))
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
        """The whole answer, once it has ended. It stays None for a stream closed before then."""
        return self._answer.completion

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if not piece.is_reasoning)

    def prefill(self) -> Iterator[tuple[int, int]]:
        """Read the prompt. After each step, give the count of its tokens done and of them all."""
        done, total = self._answer.progress
        while done < total and not (self.completion or self._closed):
            self._step()
            done, total = self._answer.progress
            yield done, total

    def pieces(self) -> Iterator[Piece]:
        """The reasoning as well as the answer. Iterating the stream itself gives the answer."""
        for event in self.events():
            if not isinstance(event, ToolCall):
                yield Piece(event.text, isinstance(event, Reasoning))

    def events(self) -> Iterator[Reasoning | Text | ToolCall]:
        """The pieces, and between them each tool call as soon as it is whole."""
        cause = None
        while not (self.completion or self._closed) or self._events:
            if not self._events:
                self._step()
            elif isinstance(event := self._events.popleft(), Reasoning | Text | ToolCall):
                yield event
            elif isinstance(event, End):
                cause = event.cause
        if self.completion and self.completion.error:
            raise RunError(self.completion.error) from cause

    def wait(self) -> Completion:
        """Run to the end. A fault in this answer is reported in its `error`, and not raised."""
        while (completion := self.completion) is None:
            if self._closed:
                raise ValueError("The stream was closed before its answer ended.")
            self._step()
        return completion

    def advance(self) -> None:
        """Run one step of the engine, for every open stream, unless this one has ended."""
        if not (self.completion or self._closed):
            self._step()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.cancel(self._request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if sys and not sys.is_finalizing():  # By then the loop's modules may be gone.
            self.close()

    def _step(self) -> None:
        try:
            self._loop.step()
        except BaseException as error:
            if self._events and getattr(self._events[-1], "cause", None) is error:
                self._events.pop()  # The reader has the error itself, so its stream is only closed.
                self._answer.completion = None
            self.close()
            raise


def _keep(events: deque[Event], event: Event) -> None:
    """A stream gives log-probabilities only in its completion, which holds them compactly."""
    if not isinstance(event, TokenLogprobs):
        events.append(event)
