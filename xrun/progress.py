"""The callback types through which long jobs report progress, without printing it themselves."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], object]

# Called as `with progress(label, total, unit) as advance:`. The unit "B" means bytes.
Progress = Callable[[str, int, str], AbstractContextManager[Advance]]


@contextmanager
def silent(label: str, total: int, unit: str) -> Iterator[Advance]:
    yield lambda amount: None
