"""Keeps every slot busy with rows, and hands over each result as it finishes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import starmap
from queue import Empty, Queue
from threading import Thread
from typing import TYPE_CHECKING

from xrun.answer.answer import Prepared
from xrun.answer.completion import verdict
from xrun.answer.events import End, Event
from xrun.batch.rows import Answers, Row, read_request
from xrun.errors import ModelError, UsageError
from xrun.protocols.openai.request import FIELD_NAMES, ChatRequest
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.api import LLM

_MOST_IGNORED = 10  # keys to warn of
_GLANCE_S = 0.001  # at a pipe, between steps


class BatchRunner:
    """Only a UsageError is a row's own fault. After any other it stays undone, for --resume."""

    def __init__(
        self,
        llm: "LLM",
        defaults: Settings,
        deliver: Callable[[Row, Answers | None], None],
        warn: Callable[[str], None],
        greedy_by_default: bool = False,
    ) -> None:
        self._greedy_by_default = greedy_by_default
        self._llm, self._defaults, self._deliver, self._warn = llm, defaults, deliver, warn
        self._open = 0
        self._ended: deque[tuple[Row, ChatRequest, list[End]]] = deque()
        self._ignored: set[str] = set()
        self._fault: BaseException | None = None

    def check(self, rows: Iterable[Row]) -> int:
        """Deliver what can be known without weights. Gives the good rows' prompt tokens."""
        tokens = 0
        for row in rows:
            if found := self._prepare(row):
                tokens += sum(len(each.request.prompt) for each in found[1][:: found[0].n])
                self._deliver(row, None)
        return tokens

    def run(self, rows: Iterable[Row], piped: bool) -> None:
        """As many rows wait as run, so that the step after one's end is full again."""
        try:
            for row in self._as_they_arrive(rows) if piped else rows:
                self._admit(row)
                while self._open >= 2 * self._llm.plan.max_num_seqs:
                    self._step()
        except (UsageError, ModelError) as error:  # The input breaks off, or a tower does not fit.
            self._fault = error
        while self._open:
            self._step()
        if self._fault:
            raise self._fault

    def _as_they_arrive(self, rows: Iterable[Row]) -> Iterator[Row]:
        arrived = Queue[Row | BaseException | None](1)

        def read() -> None:
            try:
                for row in rows:
                    arrived.put(row)
                arrived.put(None)
            except BaseException as error:
                arrived.put(error)

        Thread(target=read, daemon=True).start()
        while True:
            try:
                item = arrived.get(timeout=_GLANCE_S if self._open else None)
            except Empty:
                self._step()
                continue
            if isinstance(item, BaseException):
                raise item
            if item is None:
                return
            yield item

    def _step(self) -> None:
        try:
            self._llm.step()
        finally:  # What ended before a stall or an interrupt is kept.
            while self._ended:
                self._finish(*self._ended.popleft())

    def _finish(self, row: Row, request: ChatRequest, ends: list[End]) -> None:
        self._open -= len(ends)
        if cause := next((end.cause for end in ends if end.cause), None):
            self._fault = self._fault or cause
            return
        completions = [end.completion for end in ends]
        broken = [each for each in completions if each.error]
        if flaw := next(filter(None, map(verdict, broken or completions)), None):
            row = row.failed(flaw.code, f"{row.place}: {flaw.respell(FIELD_NAMES)}")
        self._deliver(row, None if broken else Answers(request, completions))

    def _admit(self, row: Row) -> None:
        if not (found := self._prepare(row)):
            return
        request, choices = found
        ends: dict[int, End] = {}

        def sink(index: int, event: Event) -> None:
            if isinstance(event, End):
                ends[index] = event
                if len(ends) == len(choices):
                    self._ended.append((row, request, [ends[at] for at in sorted(ends)]))

        with ExitStack() as undo:
            try:
                for index, prepared in enumerate(choices):
                    undo.callback(self._llm.submit(prepared, partial(sink, index)))
            except UsageError as error:  # A tower may have shortened the context.
                self._deliver(_refused(row, error), None)
            else:
                undo.pop_all()
                self._open += len(choices)

    def _prepare(self, row: Row) -> tuple[ChatRequest, list[Prepared]] | None:
        """The request and its choices. A bad row is delivered as such."""
        try:
            if not row.problem:
                request = read_request(row.value, self._defaults)
                config = self._llm.checkpoint.generation_config
                if self._greedy_by_default and request.settings.leaves_sampling_open(config):
                    request = replace(request, settings=replace(request.settings, temperature=0))
                for key in request.ignored:
                    self._ignore(row, key)
                return request, list(starmap(self._llm.prepare, request.choices()))
        except UsageError as error:
            row = _refused(row, error)
        self._deliver(row, None)
        return None

    def _ignore(self, row: Row, key: str) -> None:
        if key not in self._ignored and len(self._ignored) < _MOST_IGNORED:
            self._ignored.add(key)
            self._warn(f"{row.place}: ignoring the key {key[:40]!r}, here and in later rows.")


def _refused(row: Row, error: UsageError) -> Row:
    cause = str(error.respell(FIELD_NAMES))
    if cause.startswith(f"{row.place} "):  # The row is a file, and the fault is in it.
        return row.failed("invalid_file", cause)
    return row.failed("invalid_request", f"{row.place}: {cause}")
