"""Answers that arrive piece by piece, from an engine that several of them share."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from threading import Condition, Lock
from time import perf_counter
from typing import TYPE_CHECKING, Self

from xrun.answer.completion import Answer, Completion
from xrun.answer.reasoning import Piece
from xrun.engine.request import Request, Update
from xrun.errors import RunError, XrunError
from xrun.host import refuse_fork
from xrun.prompt.messages import Message, assistant_message

if TYPE_CHECKING:
    from xrun.engine.engine import Engine


class Dispatcher:
    """Steps the engine for whichever stream is being read, and gives each update to its owner.

    One thread at a time has the engine. Others, and the garbage collector, leave their changes in
    an inbox, so that they never wait for a step and never land in the middle of one.
    """

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self._answers: dict[int, Answer] = {}
        self._inbox: deque[Callable[[], object]] = deque()
        self._owner, self._released = Lock(), Condition()

    def add(self, request: Request, answer: Answer) -> int:
        sequence = self.engine.accept(request)
        self._answers[sequence.id] = answer
        self._post(partial(self.engine.enqueue, sequence))
        return sequence.id

    def abort(self, request_id: int) -> None:
        self._answers.pop(request_id, None)
        self._post(partial(self.engine.abort, request_id))

    def step(self) -> None:
        """Run a step, or wait for the one that another thread is running."""
        refuse_fork()
        if not self._take_turn(self._step):
            with self._released:
                if self._owner.locked():
                    self._released.wait()

    def finish_all(self) -> None:
        """Run every answer to its end. Their streams keep what they have not given out."""
        while self._answers:
            self.step()

    def close(self, error: str) -> None:
        self._post(partial(self._fail_all, error))
        self._post(self.engine.close)
        while self._inbox or not self.engine.is_closed:
            self.step()

    def _post(self, change: Callable[[], object]) -> None:
        self._inbox.append(change)
        self._take_turn(lambda: None)

    def _take_turn(self, work: Callable[[], None]) -> bool:
        if not self._owner.acquire(blocking=False):
            return False
        try:
            for part in (self._read_inbox, work, self._read_inbox):
                part()
        finally:
            self._owner.release()
            with self._released:
                self._released.notify_all()
        return True

    def _read_inbox(self) -> None:
        while self._inbox:
            self._inbox.popleft()()

    def _step(self) -> None:
        started = perf_counter()
        try:
            updates = self.engine.step()
            step_s = perf_counter() - started
            for update in updates:
                answer = self._answers.get(update.request_id)
                if answer is not None:
                    answer.take(update, step_s)
                if answer is None or answer.completion is not None:
                    self.abort(update.request_id)  # The engine knows nothing of stop strings.
        except BaseException as error:
            # The step may have swallowed a token of any answer, which must not go on.
            interrupted = "A step was interrupted during this answer. Ask again."
            self._fail_all(str(error) if isinstance(error, XrunError) else interrupted)
            self._read_inbox()
            raise

    def _fail_all(self, error: str) -> None:
        for request_id, answer in self._answers.copy().items():
            if answer.completion is None:
                answer.take(Update(request_id=request_id, finish="error", error=error), 0.0)
            self.abort(request_id)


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
        while not (self.completion or self._closed) or self._answer.unread:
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
            self._dispatcher.step()
        except BaseException:
            self.close()
            raise
