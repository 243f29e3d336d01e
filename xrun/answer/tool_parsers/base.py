"""What a form of tool calls consists of, and the parts that those made of JSON share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from xrun.answer.grammar.rules import Rules, literal
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Reading
from xrun.answer.tool_parsers.values import Values

# A call's `name` and `arguments`, and `as_text` if every value was written as bare text.
Written = Mapping[str, Any]
Schemas = Mapping[str, Mapping[str, Any]]  # of the arguments, by the tools' names

dumps = partial(json.dumps, ensure_ascii=False)
_NAMESPACE = re.compile(r"^(?:functions?|tools?|default_api)[.:/]")
_ARGUMENT_KEYS = ({"arguments"}, {"parameters"}, {"args"})


class ToolParser(ABC):
    openings: tuple[str, ...]  # A call starts with one of these, as a token or spelt out.
    inner_tags: tuple[str, ...] = ()
    bare = ""  # An answer that starts with this may be a call without an opening.
    untagged = ""  # The same, where leaving the opening out is a slip that no grammar allows.
    closing = ""  # the tag that ends a call
    shows_opening = True  # when no call follows it

    @abstractmethod
    def fits(self, template: str) -> bool:
        """Whether this source of a chat template asks for the form."""

    @abstractmethod
    def write(self, calls: Sequence[Written]) -> str: ...

    @abstractmethod
    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        """The calls that follow `opening`. It leaves the cursor at their end."""

    @abstractmethod
    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        """What follows each opening, as Lark. The empty one is for a bare call."""

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        """An answer that is nothing but calls."""
        return " | ".join(f"{rules.tag(opening)} {body}" for opening, body in bodies.items())

    def optional(self, rules: Rules, bodies: Mapping[str, str]) -> str | None:
        """An answer that may hold calls, unless that is any text with calls in it."""
        return None


def offered_name(name: object, offered: Collection[str]) -> str | None:
    """The tool that a name means. Models put a word such as `functions.` before it."""
    if not isinstance(name, str):
        return None
    return next((each for each in (name, _NAMESPACE.sub("", name)) if each in offered), None)


def read_calls(values: Values, needs_arguments: bool = False) -> Reading[list[Written]]:
    """One JSON object or more, in a list or not, with at most a comma or semicolon between two."""
    cursor, calls = values.cursor, list[Written]()
    listed = yield from cursor.skip("[")
    while (yield from cursor.sees("{")):
        members = yield from values.outermost(holds_arguments=True)
        calls.append(_as_call(members, needs_arguments))
        yield from cursor.skip(",", ";")
    if not calls:
        raise NoCallError
    if listed and not (yield from values.is_over()):
        yield from cursor.expect("]")
    while (yield from cursor.skip("]", "}")):
        pass
    return calls


def _as_call(members: dict[str, Any], needs_arguments: bool) -> Written:
    if members.keys() - {"type", "id"} == {"function"} and isinstance(members["function"], dict):
        members = members["function"]  # as OpenAI's API has it
    keys = members.keys() - {"name", "type", "id"}
    if keys not in _ARGUMENT_KEYS and (keys or needs_arguments):
        raise NoCallError
    arguments = members[keys.pop()] if keys else None
    if arguments in (None, "") and not needs_arguments:
        arguments = {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise NoCallError from error
    return {"name": members.get("name"), "arguments": arguments}


def object_rule(rules: Rules, schemas: Schemas, key: str = "arguments", lead: str = "") -> str:
    """A call as a JSON object, with its name first. `lead` is a part of its first terminal."""
    heads = {name: literal(f'{{"name": {dumps(name)}, "{key}": ') for name in schemas}
    heads = {name: rules.terminal(f"{lead} {head}") for name, head in heads.items()}
    return rules.either(f'{heads[name]} {rules.json(each)} "}}"' for name, each in schemas.items())


def list_rule(call: str, several: bool) -> str:
    more = f'(", " {call})*' if several else ""
    return f'" "? "[" {call} {more} "]"'
