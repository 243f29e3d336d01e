"""JSON as models write it: with the slips that leave only one meaning.

Those are Python's quotes and constants, bare keys, `=` for `:`, a last comma, doubled braces, line
breaks and lone backslashes in strings, closing brackets to spare, and a last brace left out.
"""

import json
import re
from typing import Any

from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Reading

_DEEPEST = 128  # Each token passes through a generator for every level that is open.
_WORD = re.compile(r"[\w$.+-]*")
_UNESCAPED = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_AS_JSON = {'"': r"\"", r"\'": "'"}
_QUOTING = {*_AS_JSON, r"\"", r"\/"}
_CODES = {"\\" + letter for letter in "\\bfnrtu"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}


class Values:
    """`ends` are the tags that show a call to be over."""

    quotes: tuple[str, ...] = ('"', "'")
    key_characters = _WORD

    def __init__(self, cursor: Cursor, ends: tuple[str, ...] = ()) -> None:
        self.cursor, self._ends = cursor, ends

    def outermost(self, holds_arguments: bool = False) -> Reading[dict[str, Any]]:
        """The object of a call's arguments, or the one that holds them beside the name."""
        cursor = self.cursor
        members, closed = yield from self._object(depth=0)
        if not closed and _could_close_sooner(_last(members) if holds_arguments else members):
            raise NoCallError
        while (yield from cursor.skip("}", ")")):
            pass
        end = cursor.position
        # More members show that the spare brace stood among them, and nothing says where.
        if (yield from cursor.skip(",")) and (yield from cursor.sees(*self.quotes)):
            raise NoCallError
        cursor.seek(end)
        return members

    def is_over(self) -> Reading[bool]:
        if (yield from self.cursor.sees(*self._ends)):
            return True
        return (yield from self.cursor.at_end_of_turn())

    def string(self, quote: str) -> Reading[str]:
        """What follows an opening quote."""
        cursor, start = self.cursor, self.cursor.position
        cursor.in_value = True
        yield from cursor.run(_UNESCAPED[quote])
        while (yield from cursor.peek()) == "\\":
            yield from cursor.take()
            yield from cursor.take()
            yield from cursor.run(_UNESCAPED[quote])
        cursor.in_value = False
        text = cursor.since(start)
        yield from cursor.expect(quote)
        return _unescaped(text)

    def unquoted(self, in_list: bool) -> Reading[Any]:
        word = yield from self.cursor.run(_WORD)
        return constant(word)

    def _value(self, depth: int, in_list: bool = False) -> Reading[Any]:
        if depth > _DEEPEST:
            raise NoCallError
        yield from self.cursor.space()
        start = yield from self.cursor.at("{", "[", *self.quotes)
        if not start:
            return (yield from self.unquoted(in_list))
        if start == "{":
            members, _ = yield from self._object(depth)
            return members
        yield from self.cursor.skip(start)
        return (yield from self._list(depth) if start == "[" else self.string(start))

    def _list(self, depth: int) -> Reading[list[Any]]:
        items = []
        while not (yield from self.cursor.skip("]")):
            items.append((yield from self._value(depth + 1, in_list=True)))
            if (yield from self.cursor.expect(",", "]")) == "]":
                break
        return items

    def _object(self, depth: int) -> Reading[tuple[dict[str, Any], bool]]:
        """The members, and whether a bracket closed them. Only the outermost may lack it."""
        cursor, members = self.cursor, dict[str, Any]()
        closings = ("}",) if depth else ("}", ")")
        yield from cursor.expect("{", "(")
        doubled = yield from cursor.skip("{")
        while not (yield from cursor.skip(*closings)):
            key = yield from self._key()
            members[key] = yield from self._value(depth + 1)
            if not depth and (yield from self.is_over()):
                return members, False
            if (yield from cursor.expect(",", *closings)) != ",":
                break
        if doubled and depth:
            yield from cursor.expect("}")
        return members, True

    def _key(self) -> Reading[str]:
        yield from self.cursor.space()
        quote = yield from self.cursor.skip(*self.quotes)
        if quote:
            key = yield from self.string(quote)
        else:
            key = (yield from self.cursor.run(self.key_characters)).rstrip()
        if not (quote or key):
            raise NoCallError
        yield from self.cursor.expect(":", "=")
        return key


def constant(word: str) -> Any:
    """A number, a truth value or null."""
    return _loads(_PYTHON.get(word, word))


def _loads(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # Models put real line breaks into strings.
    except ValueError as error:
        raise NoCallError from error


def _unescaped(text: str) -> str:
    escapes = set(_ESCAPE.findall(text)) - _QUOTING
    if escapes <= _CODES:
        spelt = _ESCAPE.sub(lambda found: _AS_JSON.get(found[0], found[0]), text)
        return str(_loads(f'"{spelt}"'))
    if escapes & _CODES:  # In C:\dir\new, the \n may be a line break or a part of the path.
        raise NoCallError
    return re.sub(r"""\\(["'])""", r"\1", text)


def _last(members: dict[str, Any]) -> Any:
    return next(reversed(members.values()), None)


def _could_close_sooner(arguments: Any) -> bool:
    """Whether a missing brace may as well belong inside the last argument: {a: {x: 1, b: 2}."""
    value = _last(arguments) if isinstance(arguments, dict) else None
    while isinstance(value, dict) and len(value) == 1:
        value = _last(value)
    return isinstance(value, dict) and len(value) > 1
