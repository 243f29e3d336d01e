"""Answers that arrive piece by piece, from an engine that several of them share."""

from collections.abc import Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Self

from xrun.engine.request import Request, Update
from xrun.errors import RunError
from xrun.text.completion import Answer, Completion
from xrun.text.messages import Message, assistant_message
from xrun.text.reasoning import Piece

if TYPE_CHECKING:
    from xrun.engine.loop import Engine


class Dispatcher:
    """Steps the engine for whichever stream is being read, and gives each update to its owner."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._answers: dict[int, Answer] = {}
        self._stepping = False

    def add(self, request: Request, answer: Answer) -> int:
        request_id = self.engine.add(request)
        self._answers[request_id] = answer
        return request_id

    def step(self) -> None:
        started = perf_counter()
        self._stepping = True
        try:
            updates = self.engine.step()
        finally:
            self._stepping = False
        step_s = perf_counter() - started
        for update in updates:
            answer = self._answers.get(update.request_id)
            if answer is not None:
                answer.take(update, step_s)
            if answer is None or answer.completion is not None:
                self.abort(update.request_id)  # The engine knows nothing of stop strings.

    def finish_all(self) -> None:
        """Run every answer to its end. Their streams keep what they have not given out."""
        try:
            while self.engine.busy:
                self.step()
        except BaseException:
            self.fail_all("A step was interrupted during this answer. Ask again.")
            raise

    def fail_all(self, error: str) -> None:
        for request_id, answer in list(self._answers.items()):
            if answer.completion is None:
                answer.take(Update(request_id=request_id, finish="error", error=error), 0.0)
            self.abort(request_id)

    def abort(self, request_id: int) -> None:
        self._answers.pop(request_id, None)
        # The garbage collector can drop a stream in mid-step. Its next update aborts it then.
        if not self._stepping:
            self.engine.abort(request_id)


class Stream:
    """An iterator over the pieces of one answer. Closing or dropping it frees its slot."""

    def __init__(self, dispatcher: Dispatcher, request_id: int, answer: Answer) -> None:
        self._dispatcher = dispatcher
        self._request_id = request_id
        self._answer = answer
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
        done, total = self._answer.prefill
        while done < total and not (self.completion or self._closed):
            self._step()
            done, total = self._answer.prefill
            yield done, total

    def pieces(self) -> Iterator[Piece]:
        """The reasoning as well as the answer. Iterating the stream itself gives the answer."""
        while self._answer.unread or not (self.completion or self._closed):
            if self._answer.unread:
                yield self._answer.unread.popleft()
            else:
                self._step()
        if self.completion and self.completion.error:
            raise RunError(self.completion.error)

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
            self._dispatcher.abort(self._request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        # An answer that ended has left the engine, which may itself be gone by now.
        if self.completion is None:
            self.close()

    def _step(self) -> None:
        try:
            if not self._dispatcher.engine.busy:
                raise RunError("The engine no longer has this request. Ask again.")
            self._dispatcher.step()
        except BaseException:
            self.close()
            # The step may have swallowed a token of any other answer, which must not go on.
            self._dispatcher.fail_all("A step was interrupted during this answer. Ask again.")
            raise
