"""Reading a body's nested fields. One that is wrong is refused under its whole path."""

from collections.abc import Iterator
from typing import Any

from xrun.errors import UsageError
from xrun.fields import Object

_WORDS = {str: "a string", bool: "true or false", dict: "a JSON object", list: "a list"}


class Fields:
    """An object in a body. Null counts as absent."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise UsageError(f"{path} must be a JSON object.", param=path, code="invalid_value")
        self.values: Object = values
        self._prefix = path and f"{path}."

    def need(self, key: str, *kinds: type) -> Any:
        if not isinstance(value := self.values.get(key), kinds):
            raise self.refusal(key, f"must be {' or '.join(_WORDS[x] for x in kinds)}.")
        return value

    def get(self, key: str, *kinds: type) -> Any:
        """Without `kinds`, the check is left to the chat body."""
        value = self.values.get(key)
        return self.need(key, *kinds) if kinds and value is not None else value

    def one_of(self, key: str, *choices: str) -> str:
        if (value := self.values.get(key)) not in choices:
            raise self.refusal(key, f"must be one of {', '.join(choices)}.")
        return str(value)

    def inner(self, key: str) -> "Fields":
        return Fields(self.get(key, dict) or {}, self.path(key))

    def each(self, key: str) -> Iterator["Fields"]:
        for at, value in enumerate(self.get(key, list) or ()):
            yield Fields(value, f"{self._prefix}{key}[{at}]")

    def parts(self, key: str) -> Iterator["Fields"]:
        """A string stands for one part of the type `text`."""
        if isinstance(value := self.get(key, str, list), str):
            yield Fields({"type": "text", "text": value})
        else:
            yield from self.each(key)

    def path(self, key: str) -> str:
        return self._prefix + key

    def refusal(self, key: str, problem: str, code: str = "invalid_value") -> UsageError:
        return UsageError(f"{self.path(key)} {problem}", param=self.path(key), code=code)

    def unsupported(self, key: str, fix: str) -> UsageError:
        """For the word that is under this key."""
        problem = f"is {self.values[key][:40]!r}, which is not supported. {fix}"
        return self.refusal(key, problem, "unsupported")
