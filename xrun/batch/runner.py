"""Keeps every slot busy with rows, and hands over each result as it finishes."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from xrun.batch.request import RowRequest, read_request
from xrun.batch.results import Result, judge
from xrun.batch.rows import Row, RowError
from xrun.errors import ModelError, UsageError
from xrun.images.parts import has_images, read_parts
from xrun.prompt.messages import to_messages
from xrun.settings import Settings

if TYPE_CHECKING:
    from xrun.answer.stream import Stream
    from xrun.api import LLM

_MOST_IGNORED = 10  # keys to warn of
_SHORTEST_TRIAL = 64
# Templates, tokenizers and grammars are handed a row's own data, and fail on it in their own ways.
_BAD_ROW = (UsageError, TypeError, ValueError, LookupError, AttributeError, RecursionError)


@dataclass(frozen=True)
class _Running:
    row: Row
    request: RowRequest
    stream: "Stream"
    trial_limit: int | None


class BatchRunner:
    """A request reserves pages for its whole token limit, though most answers end far sooner.

    Where that would leave slots empty, a row first runs as a trial within one slot's share of the
    cache. If it needs more, it runs again in full with the same seed, so the text is the same.
    """

    def __init__(
        self,
        llm: "LLM",
        defaults: Settings,
        deliver: Callable[[Result], None],
        warn: Callable[[str], None],
    ) -> None:
        self._llm, self._defaults, self._deliver, self._warn = llm, defaults, deliver, warn
        self._running: dict[int, _Running] = {}
        self._ignored: set[str] = set()
        self._trials = self._repeats = 0

    def check(self, rows: Iterable[Row]) -> int:
        """Deliver what can be known without weights. Gives the good rows' prompt tokens."""
        tokens = 0
        for row in rows:
            problem = row.problem
            try:
                if not problem:
                    request = self._request(row)
                    tokens += self._llm.check(request.prompt, **vars(request.settings))
            except _BAD_ROW as error:
                problem = _refusal(row, error)
            self._deliver(Result(row, problem=problem))
        return tokens

    def run(self, rows: Iterable[Row]) -> None:
        """A row is read only when a slot is free for it. The weights must be loaded."""
        try:
            for row in rows:
                self._admit(row)
                while len(self._running) >= self._llm.plan.max_num_seqs:
                    self.step()
        except (UsageError, ModelError):  # The input breaks off, or a late tower does not fit.
            self._drain()
            raise
        else:
            self._drain()
        finally:
            for each in self._running.values():
                each.stream.close()

    def step(self) -> bool:
        """Run one step of the engine. False if there is nothing to do."""
        if not self._running:
            return False
        next(iter(self._running.values())).stream.advance()
        for each in list(self._running.values()):
            if (completion := each.stream.completion) is None:
                continue
            del self._running[each.row.number]
            each.stream.close()
            if each.trial_limit and completion.usage.completion_tokens >= each.trial_limit:
                self._repeats += 1
                self._start(each.row, each.request, None)
                continue
            if each.request.one_call:
                completion = replace(completion, tool_calls=completion.tool_calls[:1])
            self._deliver(judge(each.row, completion))
        return True

    def _drain(self) -> None:
        while self.step():
            pass

    def _admit(self, row: Row) -> None:
        problem = row.problem
        try:
            if not problem:
                request = self._request(row)
                self._start(row, request, self._trial_limit(request))
        except _BAD_ROW as error:
            problem = _refusal(row, error)
        if problem:
            self._deliver(Result(row, problem=problem))

    def _request(self, row: Row) -> RowRequest:
        request = read_request(row.value, self._defaults)
        if has_images(request.prompt) and self._llm.plan.takes_images:
            # A row is encoded more than once, and an image should be fetched only once.
            messages = read_parts(to_messages(request.prompt), request.settings.fetch_images)
            request = replace(request, prompt=messages)
        for key in request.ignored:
            if key not in self._ignored and len(self._ignored) < _MOST_IGNORED:
                self._ignored.add(key)
                self._warn(f"{row.place}: ignoring the key {key[:40]!r}, here and in later rows.")
        return request

    def _start(self, row: Row, request: RowRequest, trial_limit: int | None) -> None:
        settings = request.settings
        if trial_limit:
            self._trials += 1
            # A fresh seed for the second run would favour short answers.
            if settings.sampling(self._llm.checkpoint.generation_config).seed is None:
                request = replace(request, settings=replace(settings, seed=secrets.randbits(63)))
            settings = replace(request.settings, max_tokens=trial_limit)
        stream = self._llm.stream(request.prompt, **vars(settings))
        self._running[row.number] = _Running(row, request, stream, trial_limit)

    def _trial_limit(self, request: RowRequest) -> int | None:
        plan, settings = self._llm.plan, request.settings
        share = plan.num_pages // plan.max_num_seqs * plan.block_size
        # Trials are wasted on a job of long answers.
        if share >= plan.max_model_len or settings.ignore_eos or 4 * self._repeats > self._trials:
            return None
        room = share - len(self._llm.encode(request.prompt, **vars(settings)))
        return room if _SHORTEST_TRIAL <= room < (settings.token_limit or 0) else None


def _refusal(row: Row, error: Exception) -> RowError:
    cause = str(error)
    if not isinstance(error, UsageError):
        cause = f"Its fields cannot be used ({type(error).__name__}: {cause[:200]}). Check them."
    cause = " ".join(cause.splitlines())
    if cause.startswith(f"{row.place} "):  # The row is a file, and the fault is in it.
        return RowError(code="invalid_file", message=cause)
    return RowError(code="invalid_request", message=f"{row.place}: {cause}")
