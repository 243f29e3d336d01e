"""Reading a body's nested fields. One that is wrong is refused under its whole path."""

from collections.abc import Iterator
from typing import Any

from xrun.errors import UsageError
from xrun.fields import Object, declared
from xrun.sampling import Sampling

_WORDS = {str: "a string", bool: "true or false", dict: "a JSON object", list: "a list"}
# Few of these are in either dialect, and they mean what they mean in a chat body.
_SHARED = (*declared(Sampling), "chat_template_kwargs", "ignore_eos", "thinking_budget")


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
        return Fields(self.get(key, dict) or {}, self._prefix + key)

    def each(self, key: str) -> Iterator["Fields"]:
        for at, value in enumerate(self.get(key, list) or ()):
            yield Fields(value, f"{self._prefix}{key}[{at}]")

    def parts(self, key: str) -> Iterator["Fields"]:
        """A string stands for one part of the type `text`."""
        if isinstance(value := self.get(key, str, list), str):
            yield Fields({"type": "text", "text": value})
        else:
            yield from self.each(key)

    def refusal(self, key: str, problem: str, code: str = "invalid_value") -> UsageError:
        return UsageError(f"{self._prefix}{key} {problem}", param=self._prefix + key, code=code)

    def unsupported(self, key: str, fix: str) -> UsageError:
        """For the word that is under this key."""
        problem = f"is {self.values[key][:40]!r}, which is not supported. {fix}"
        return self.refusal(key, problem, "unsupported")


def shared_fields(body: Fields) -> dict[str, Any]:
    return {key: body.get(key) for key in _SHARED}


def text_part(text: str) -> Object:
    return {"type": "text", "text": text}


def function_tool(name: str, description: str | None, schema: object, strict: bool) -> Object:
    """A template prints every key, so it has none that says nothing."""
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {key: x for key, x in function.items() if x}}


def function_call(key: str, name: str, arguments: object) -> Object:
    return {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_choice(name: str) -> Object:
    return {"type": "function", "function": {"name": name}}


def schema_format(form: Fields) -> Object:
    return {"type": "json_schema", "json_schema": {"schema": form.need("schema", dict)}}
