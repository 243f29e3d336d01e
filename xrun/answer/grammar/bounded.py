"""Work on a grammar runs in a sandbox, since a short schema can take any time, memory or stack.

Each piece of work first gets a small quota, which ordinary schemas never reach. One that needs
more starts again with the full quota, at a low priority and one at a time.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, Generic, TypeVar

from xrun.errors import UsageError
from xrun.io.sandbox import LimitError, Quota, Sandbox

T = TypeVar("T")

QUICK = Quota(seconds=0.1, mib=32)
FULL = Quota(seconds=5, mib=256, niceness=5)
_QUICK_KEPT, _FULL_KEPT = 16, 4  # A compiled grammar keeps its memory for as long as it is kept.
_full_quota = Lock()
_quick_only = ContextVar("quick_only", default=False)


class HeavyGrammarError(Exception):
    """Within `quick_only`, a grammar needs the full quota."""


@contextmanager
def quick_only() -> Iterator[None]:
    """For a thread that must not be kept long. Its caller repeats the job on another."""
    token = _quick_only.set(True)
    try:
        yield
    finally:
        _quick_only.reset(token)


@dataclass
class _Slot:
    lock: Lock = field(default_factory=Lock)
    outcome: Any = None  # a result, or the error to raise


class Once(Generic[T]):
    """Keeps the last results and refusals. Threads that ask for the same one share the work."""

    def __init__(self, work: Callable[..., T], kept: int = 1) -> None:
        self._work, self._kept = work, kept
        self._slots: OrderedDict[object, _Slot] = OrderedDict()
        self._lock = Lock()

    def __call__(self, *key: object) -> T:
        with self._lock:
            slot = self._slots.setdefault(key, _Slot())
            self._slots.move_to_end(key)
            if len(self._slots) > self._kept:
                self._slots.popitem(last=False)
        with slot.lock:
            if slot.outcome is None or not getattr(slot.outcome, "is_alive", True):
                try:
                    slot.outcome = self._work(*key)
                except (UsageError, LimitError) as error:
                    slot.outcome = copy(error)  # without the frames of its traceback
            outcome: T = slot.outcome
        if isinstance(outcome, Exception):
            raise copy(outcome)  # Front ends respell an error in place.
        return outcome


class Bounded(Generic[T]):
    """`work` takes the quota and then the key."""

    def __init__(self, work: Callable[..., T]) -> None:
        def alone(*key: object) -> T:
            with _full_quota:
                return work(FULL, *key)

        self._quick = Once(lambda *key: work(QUICK, *key), _QUICK_KEPT)
        self._full = Once(alone, _FULL_KEPT)

    def __call__(self, *key: object) -> T:
        try:
            return self._quick(*key)
        except LimitError:
            if _quick_only.get():
                raise HeavyGrammarError from None
        try:
            return self._full(*key)
        except LimitError as error:
            raise UsageError(
                f"The schema cannot be enforced: compiling it {error}, which is the limit.\n"
                "Give fewer or smaller schemas, with simpler patterns and references.",
                code="limit_exceeded",
            ) from error


# The first of all sandboxes. What it imports needs no torch and no numpy.
root = Once(
    lambda: Sandbox.start(
        "llguidance", "xrun.answer.grammar.guidance", "xrun.answer.grammar.call_rules"
    )
)
