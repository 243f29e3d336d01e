"""What a form of tool calls consists of, and the parts that those made of JSON share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from xrun.answer.rules import Rules, literal

Written = Mapping[str, Any]  # a call's `name` and `arguments`
Schemas = Mapping[str, Mapping[str, Any]]  # of the arguments, by the tools' names

dumps = partial(json.dumps, ensure_ascii=False)
_DECODER = json.JSONDecoder(strict=False)  # Models put real line breaks into strings.
_SPACE = re.compile(r"\s*")
_LONGEST_ATOM = len(r"\ud83d\ude42")  # JSON that is cut in one is faulted at its start.


class NoCallError(Exception):
    """No more text could make this a call."""


class UnfinishedError(NoCallError):
    """This is no call yet."""


class Found(NamedTuple):
    calls: list[Written]
    end: int


class Form(ABC):
    openings: tuple[str, ...]  # A call starts with one of these, as a token or spelt out.
    inner_tags: tuple[str, ...] = ()
    bare = ""  # An answer that starts with this may be a call without an opening.
    values_are_text = False
    shows_opening = True  # when no call follows it

    @abstractmethod
    def fits(self, template: str) -> bool:
        """Whether this source of a chat template asks for the form."""

    @abstractmethod
    def write(self, calls: Sequence[Written]) -> str: ...

    @abstractmethod
    def read(self, text: str, opening: str, last: bool) -> Found:
        """The calls at the start of `text`, which follows `opening`. If `last`, no more comes."""

    @abstractmethod
    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        """What follows each opening, as Lark. The empty one is for a bare call."""

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        """An answer that is nothing but calls."""
        return " | ".join(f"{rules.tag(opening)} {body}" for opening, body in bodies.items())

    def optional(self, rules: Rules, bodies: Mapping[str, str]) -> str | None:
        """An answer that may hold calls, unless that is any text with calls in it."""
        return None


def skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def expect(text: str, at: int, tag: str) -> int:
    """The place after a tag, which may follow white space."""
    at = skip_space(text, at)
    if text.startswith(tag, at):
        return at + len(tag)
    raise UnfinishedError if tag.startswith(text[at:]) else NoCallError


def read_json(text: str, at: int, bracket: str) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, expect(text, at, bracket) - 1)
    except json.JSONDecodeError as error:
        cut = error.msg.startswith("Unterminated") or len(text) - error.pos <= _LONGEST_ATOM
        raise (UnfinishedError if cut else NoCallError) from error
    except (ValueError, RecursionError) as error:
        raise NoCallError from error


def as_call(value: object, needs_arguments: bool = False) -> Written:
    if not isinstance(value, dict):
        raise NoCallError
    keys = value.keys() - {"name", "type", "id"}
    if keys not in ({"arguments"}, {"parameters"}) and (keys or needs_arguments):
        raise NoCallError
    arguments = value[keys.pop()] if keys else {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise NoCallError from error
    return {"name": value.get("name"), "arguments": arguments}


def read_objects(text: str, needs_arguments: bool = False) -> Found:
    """One call or more, with at most a semicolon between two."""
    calls, at = [], 0
    while True:
        value, at = read_json(text, at, "{")
        calls.append(as_call(value, needs_arguments))
        at = skip_space(text, at)
        at = skip_space(text, at + text.startswith(";", at))
        if not text.startswith("{", at):
            return Found(calls, at)


def read_list(text: str, needs_arguments: bool = False) -> Found:
    values, end = read_json(text, 0, "[")
    return Found([as_call(value, needs_arguments) for value in values], end)


def object_rule(rules: Rules, schemas: Schemas, key: str = "arguments", lead: str = "") -> str:
    """A call as a JSON object, with its name first. `lead` is a part of its first terminal."""
    heads = {name: literal(f'{{"name": {dumps(name)}, "{key}": ') for name in schemas}
    heads = {name: rules.terminal(f"{lead} {head}") for name, head in heads.items()}
    return rules.either(f'{heads[name]} {rules.json(each)} "}}"' for name, each in schemas.items())


def list_rule(call: str, several: bool) -> str:
    more = f'(", " {call})*' if several else ""
    return f'" "? "[" {call} {more} "]"'
