"""Who holds each page of the KV cache."""

from collections.abc import Iterable


class PageAllocator:
    """Sequences pin pages, and the prefix cache keeps them. One that has neither is free."""

    def __init__(self, pages: int) -> None:
        self.free = list(reversed(range(pages)))  # a stack, so a light load stays in warm memory
        self.pins, self.keeps = [0] * pages, [0] * pages
        self.available = pages  # those that are free, or that the prefix cache could give up

    def take(self) -> int:
        self.pin([page := self.free.pop()])
        return page

    def pin(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.available -= not self.pins[page]
            self.pins[page] += 1

    def unpin(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.pins[page] -= 1
            self.available += not self.pins[page]
            self._free_if_unheld(page)

    def keep(self, page: int) -> None:
        self.keeps[page] += 1

    def forget(self, page: int) -> None:
        self.keeps[page] -= 1
        self._free_if_unheld(page)

    def _free_if_unheld(self, page: int) -> None:
        if not (self.pins[page] or self.keeps[page]):
            self.free.append(page)
