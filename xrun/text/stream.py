"""Answers that arrive piece by piece, from an engine that several of them share."""

from time import perf_counter
from typing import TYPE_CHECKING, Self

from xrun.engine.request import Request, Update
from xrun.errors import RunError
from xrun.text.completion import Answer, Completion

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
    def completion(self) -> Completion | None:
        """The whole answer, once it has ended. It stays None for a stream closed before then."""
        return self._answer.completion

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not (self._answer.unread or self.completion or self._closed):
            self._step()
        if self._answer.unread:
            return self._answer.unread.popleft()
        if self.completion and self.completion.error:
            raise RunError(self.completion.error)
        raise StopIteration

    def wait(self) -> Completion:
        """Run to the end. A fault in this answer is reported in its `error`, and not raised."""
        while (completion := self.completion) is None:
            if self._closed:
                raise ValueError("The stream was closed before its answer ended.")
            self._step()
        return completion

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._dispatcher.abort(self._request_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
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
