"""The log-probabilities of an answer or a prompt, kept as numbers until someone reads them."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, overload

from xrun.engine.request import Logprobs

Entry = dict[str, Any]  # of OpenAI's `logprobs.content`


class LogprobTable(Sequence[Entry]):
    """Makes an entry each time it is read. An alternative takes 12 bytes here, and 400 there."""

    def __init__(self, describe: Callable[[int, Logprobs | None], Entry]) -> None:
        self._describe = describe
        # A row is a token and then its alternatives. Row i spans _edges[i] to _edges[i + 1].
        self._tokens, self._values, self._edges = array("i"), array("d"), array("q", [0])
        self._unscored: set[int] = set()

    def add(self, token: int, logprobs: Logprobs | None) -> None:
        """`logprobs` is None for a prompt's first token, which nothing predicts."""
        if logprobs is None:
            self._unscored.add(len(self))
            logprobs = Logprobs(0.0, ())
        for each, value in ((token, logprobs.logprob), *logprobs.top):
            self._tokens.append(each)
            self._values.append(value)
        self._edges.append(len(self._tokens))

    def __len__(self) -> int:
        return len(self._edges) - 1

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        row = range(len(self))[index]
        if isinstance(row, range):
            return [self[each] for each in row]
        span = slice(self._edges[row], self._edges[row + 1])
        (token, value), *top = zip(self._tokens[span], self._values[span], strict=True)
        return self._describe(token, None if row in self._unscored else Logprobs(value, tuple(top)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy is a plain list, which needs no tokenizer."""
        return list, (list(self),)


class ListedWhenRead:
    """A dataclass field that takes a `LogprobTable`, and reads as a plain list of its entries."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, entries: Sequence[Entry] | None) -> None:
        vars(instance)[self._name] = entries

    def __get__(self, instance: object, owner: type | None = None) -> list[Entry] | None:
        if instance is None:
            return None  # the field's default
        held = vars(instance)
        if isinstance(held[self._name], LogprobTable):
            held[self._name] = list(held[self._name])
        entries: list[Entry] | None = held[self._name]
        return entries
