"""What a route needs of a dialect's answer."""

from collections.abc import Iterator
from typing import Any, Protocol

from xrun.answer.events import Event
from xrun.fields import Object

Events = Iterator[Object]  # Each names its `type`. Write one out before taking the next.


class Reply(Protocol):
    body: dict[str, Any]  # What the events add up to, which is the response without a stream.

    def begin(self) -> Events: ...
    def keep_alive(self) -> Events: ...
    def take(self, event: Event) -> Events: ...
    def fail(self, error: Object) -> Events: ...
