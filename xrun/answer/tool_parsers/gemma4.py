"""`<|tool_call>call:NAME{key:<|"|>text<|"|>,count:2}<tool_call|>`: JSON with bare keys."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from xrun.answer.arguments import bare_options
from xrun.answer.grammar.rules import Rules, literal, without
from xrun.answer.tool_parsers.base import Schemas, ToolParser, Written, dumps
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Reading
from xrun.answer.tool_parsers.parameters import alone, listed_parameters, of_length
from xrun.answer.tool_parsers.values import Values, constant

OPENING, CLOSING, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_CALL = "call:"
_NAME = re.compile(r"[^\s{(<]*")
_BARE = re.compile(r"[^,{}\[\])<]*")
_BARE_AFTER_COMMA = re.compile(r"[^:={}\[\]<]*")
_PLAIN_WORDS = re.compile(r"[\w/~][\w/~@. -]*")
# Text that lost its closing quote, and can hold no other argument, then the end of the last call.
_UNCLOSED = re.compile(rf"([^{{}}\[\],]*[^{{}}\[\],\"'])\}}{re.escape(CLOSING)}\s*")
_DEEPEST = 8  # A grammar has JSON's own syntax below this, and for what is not plain.
_NOTES = {"type", "description", "title", "default", "examples"}


class _Values(Values):
    """Text stands unescaped between two `QUOTE`s, of which the model may forget either or both."""

    quotes = (QUOTE, *Values.quotes)
    key_characters = re.compile(r"""[^{}\[\](),:="'<]*""")

    def string(self, quote: str) -> Reading[str]:
        if quote != QUOTE:
            return (yield from super().string(quote))
        cursor, start = self.cursor, self.cursor.position
        text = yield from cursor.until(QUOTE)
        if (yield from cursor.skip(QUOTE)):
            return text
        unclosed = _UNCLOSED.fullmatch(text)
        if not (unclosed and cursor.finished):
            raise NoCallError
        cursor.seek(start + unclosed.end(1))
        return unclosed[1]

    def unquoted(self, in_list: bool) -> Reading[Any]:
        cursor = self.cursor
        text = yield from cursor.run(_BARE)
        end, rest = cursor.position, ""
        if not in_list:  # In a list, a comma may as well start the next item.
            rest = yield from cursor.run(_BARE_AFTER_COMMA)
        if not rest.rstrip().endswith(",") and (yield from cursor.skip(QUOTE)):
            return text + rest
        cursor.seek(end)
        try:
            return constant(text.strip())
        except NoCallError:
            if not _PLAIN_WORDS.fullmatch(text.strip()):
                raise
            return text.strip()


class Gemma4(ToolParser):
    openings = (OPENING,)
    inner_tags = (CLOSING, QUOTE)
    untagged, closing = _CALL, CLOSING

    def fits(self, template: str) -> bool:
        return OPENING in template

    def write(self, calls: Sequence[Written]) -> str:
        return "".join(f"{OPENING}call:{x['name']}{_spelt(x['arguments'])}{CLOSING}" for x in calls)

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        values = _Values(cursor, (OPENING, CLOSING))
        yield from cursor.skip(_CALL, ":")
        yield from cursor.space()
        name = yield from cursor.run(_NAME)
        # A name alone is a call only between both tags.
        if opening and (yield from cursor.skip(CLOSING)):
            return [{"name": name, "arguments": {}}]
        arguments = yield from values.outermost()
        if not (yield from values.is_over()):
            raise NoCallError
        yield from cursor.skip(CLOSING)
        return [{"name": name, "arguments": arguments}]

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        calls = (
            f"{literal(f'call:{name}')} {_object(rules, schema, schema, 0)}"
            for name, schema in schemas.items()
        )
        return {OPENING: f"{rules.either(calls)} {rules.tag(CLOSING)}"}

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        return f"({rules.tag(OPENING)} {bodies[OPENING]}){'+' * several}"


def _spelt(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelt(x)}" for key, x in sorted(value.items())) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_spelt, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else dumps(value)


def _object(rules: Rules, schema: Mapping[str, Any], root: Mapping[str, Any], depth: int) -> str:
    """Its keys in the template's order, which is sorted."""
    properties, required = listed_parameters(schema)
    if not properties and schema.get("additionalProperties", True) is True:
        return _any_object(rules)
    start, rest = ['""'], ""  # the ways to write the members from one on: first, and after others
    for name in sorted(properties, reverse=True):
        key = literal(f"{name}:" if re.fullmatch(r"[\w.-]+", name) else f"{dumps(name)}:")
        member = rules.either([f"{key} {_value(rules, properties[name], root, depth + 1)}"])
        start = [f"{member} {rest}", *(() if name in required else start)]
        rest = rules.either([f'("," {member}){"?" * (name not in required)} {rest}'])
    return f'"{{" {rules.either(start)} "}}"'


def _any_object(rules: Rules) -> str:
    value = f"({_text(rules, [(0, None)])} | {rules.json({})})"
    member = rules.either([rf'/[A-Za-z_][A-Za-z0-9_.-]*/ ":" {value}'])
    return f'"{{" ({member} ("," {member})*)? "}}"'


def _value(rules: Rules, schema: Any, root: Mapping[str, Any], depth: int) -> str:
    if (options := bare_options(schema, root)) is not None:
        texts = [each for each in options if each != "null"]
        return rules.either([_text(rules, texts)] * bool(texts) + ['"null"'] * (texts != options))
    match schema if depth < _DEEPEST else None:
        case {"type": "array", "items": items} if schema.keys() <= {"items", *_NOTES}:
            item = _value(rules, items, root, depth + 1)
            return rules.either([f'"[" ({item} ("," {item})*)? "]"'])
        case {"type": "object", "properties": {**listed}} if (
            schema.keys() <= {"properties", "required", "additionalProperties", *_NOTES}
            and listed.keys() >= {*schema.get("required", ())}
            and listed
        ):
            return rules.either([_object(rules, schema, root, depth)])
    return rules.json(alone(schema, root))


def _text(rules: Rules, options: Sequence[str | tuple[int, int | None]]) -> str:
    each = (
        literal(x) if isinstance(x, str) else f"({of_length(*x)} & {without(QUOTE)})"
        for x in options
    )
    body, quote = " | ".join(each), rules.tag(QUOTE)
    if rules.token_id(QUOTE) is None:  # Then only one terminal can tell where free text ends.
        return rules.terminal(f"{quote} ({body}) {quote}")
    return f"{quote} {rules.terminal(body)} {quote}"
