"""`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import re
from collections.abc import Mapping
from typing import Any

from xrun.answer.arguments import bare_options
from xrun.answer.grammar.rules import Rules, literal, without
from xrun.answer.tool_parsers.base import Schemas, Written, dumps
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Reading
from xrun.answer.tool_parsers.hermes import CLOSING, OPENING, Hermes
from xrun.answer.tool_parsers.parameters import alone, listed_parameters, of_length
from xrun.answer.tool_parsers.values import Values

_FUNCTION, _END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_NAME = re.compile(r"[^>\n]*")
_SHORT_END = re.compile(rf"(?:{_PARAMETER_END}|(?={_END}))(?=\s*(?:{_END}\s*)?{CLOSING})")
_VALUE_END = literal("\n</parameter>\n")


class Qwen3Coder(Hermes):
    openings = (OPENING, _FUNCTION)  # The model often leaves out the first.

    def fits(self, template: str) -> bool:
        return OPENING in template and "<parameter=" in template

    def _body(self, call: Written) -> str:
        texts = {k: v if isinstance(v, str) else dumps(v) for k, v in call["arguments"].items()}
        parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
        return f"{_FUNCTION}{call['name']}>\n{parameters}{_END}"

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        if opening == OPENING and not (yield from cursor.skip(_FUNCTION)):
            return (yield from super().read(cursor, opening))  # as earlier Qwens wrote calls
        name, arguments = (yield from _name(cursor)), dict[str, Any]()
        as_text = not (yield from cursor.sees("{"))
        if not as_text:
            arguments = yield from Values(cursor, (_END, CLOSING)).outermost()
        while not (yield from _skip_end(cursor, opening, lenient=True)):
            yield from cursor.expect(_PARAMETER)
            key = yield from _name(cursor)
            text = yield from _text(cursor, opening)
            arguments[key] = text.removeprefix("\n").removesuffix("\n")
        return [{"name": name, "arguments": arguments, "as_text": as_text}]

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        function = rules.either(
            f"{literal(name + '>' + chr(10))} {_parameters(rules, schema)} {literal(_END)}"
            for name, schema in schemas.items()
        )
        closing = rf'"\n" {rules.tag(CLOSING)}'
        return {
            OPENING: rf'"\n"? {literal(_FUNCTION)} {function} {closing}',
            _FUNCTION: f"{function} ({closing})?",
        }


def _name(cursor: Cursor) -> Reading[str]:
    name = yield from cursor.run(_NAME)
    if (yield from cursor.take()) != ">" or not name:
        raise NoCallError
    return name.strip().strip("\"'")


def _skip_end(cursor: Cursor, opening: str, lenient: bool) -> Reading[bool]:
    """Take the end of the call, if it stands here. If `lenient`, it may lack `</function>`."""
    start = cursor.position
    ended = yield from cursor.skip(_END)
    if (ended or lenient) and (yield from cursor.skip(CLOSING)):
        return True
    if ended and (opening != OPENING or (yield from cursor.at_end())):
        return True
    if ended and (yield from cursor.sees(OPENING, _FUNCTION)):
        return True
    cursor.seek(start)
    return False


def _text(cursor: Cursor, opening: str) -> Reading[str]:
    """Values are not escaped, so a closing tag counts only before the next parameter or the end."""
    start = cursor.position
    while True:
        # A parameter that was never closed would swallow the next one.
        yield from cursor.until(_PARAMETER_END, f"\n{_PARAMETER}")
        end = cursor.position
        if not (yield from cursor.skip(_PARAMETER_END)):
            return _text_before_short_end(cursor, start)
        after = cursor.position
        if (yield from cursor.sees(_PARAMETER)) or (yield from _skip_end(cursor, opening, False)):
            cursor.seek(end)
            text = cursor.since(start)
            cursor.seek(after)
            return text


def _text_before_short_end(cursor: Cursor, start: int) -> str:
    """No proper end came. So `</tool_call>` after only one of the two other tags was the end."""
    text = cursor.since(start)
    end = _SHORT_END.search(text)
    if not end or _FUNCTION in text[: end.start()] or _PARAMETER in text[: end.start()]:
        raise NoCallError
    another_call = OPENING in text[end.end() :]
    if not ((another_call or cursor.finished) and cursor.rewind(start + end.end())):
        raise NoCallError
    return text[: end.start()]


def _parameters(rules: Rules, schema: Mapping[str, Any]) -> str:
    properties, required = listed_parameters(schema)
    if not properties and schema.get("additionalProperties", True) is True:
        return rf'("<parameter=" /[^<>\s]+/ ">\n" {_value(rules, {"type": "string"}, schema)})*'
    return " ".join(
        f"({literal(f'<parameter={name}>' + chr(10))} {_value(rules, each, schema)})"
        + "?" * (name not in required)
        for name, each in properties.items()
    )


def _value(rules: Rules, schema: object, root: Mapping[str, Any]) -> str:
    """With its closing tag, which has to be in the same terminal to end free text."""
    if (options := bare_options(schema, root)) is None:
        return f"{rules.json(alone(schema, root))} {_VALUE_END}"
    texts = [
        literal(option)
        if isinstance(option, str)
        else f"({of_length(*option)} & {without('</parameter>')} & {without('<parameter=')})"
        for option in options
    ]
    return rules.terminal(f"({' | '.join(texts)}) {_VALUE_END}")
