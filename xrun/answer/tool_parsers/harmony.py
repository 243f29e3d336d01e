"""gpt-oss's call: a message to `functions.NAME` that holds the arguments, and ends the answer."""

import re
from collections.abc import Mapping, Sequence

from xrun.answer.grammar.rules import ANY_TEXT, Rules, literal
from xrun.answer.tool_parsers.base import Schemas, ToolParser, Written, dumps
from xrun.answer.tool_parsers.cursor import Cursor, Reading
from xrun.answer.tool_parsers.values import Values

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
OPENING = f"{CHANNEL}commentary to=functions."
_NAME = re.compile(r"[^\s<]*")


class Harmony(ToolParser):
    """Its grammars begin after the channel's tag, up to which the constraint leads."""

    openings = (OPENING,)
    inner_tags = (MESSAGE,)

    def fits(self, template: str) -> bool:
        return CHANNEL in template and "functions." in template

    def write(self, calls: Sequence[Written]) -> str:
        each = (f"{OPENING}{call['name']}{MESSAGE}{dumps(call['arguments'])}" for call in calls)
        return "".join(each)

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        values = Values(cursor, self.openings)
        name = yield from cursor.run(_NAME)
        yield from cursor.expect(MESSAGE)
        if (yield from values.is_over()):
            return [{"name": name, "arguments": {}}]
        return [{"name": name, "arguments": (yield from values.outermost())}]

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        kind = f'{rules.tag("<|constrain|>")} "json" {rules.tag(MESSAGE)}'
        calls = (
            f"{literal(f'commentary to=functions.{name} ')} {kind} {rules.json(schema)}"
            for name, schema in schemas.items()
        )
        return {OPENING: rules.either(calls)}

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        return bodies[OPENING]

    def optional(self, rules: Rules, bodies: Mapping[str, str]) -> str:
        text = f"{rules.tag(MESSAGE)} {rules.terminal(ANY_TEXT)}?"
        turn = f'{rules.tag(END)} {rules.tag(START)} "assistant" {rules.tag(CHANNEL)}'
        return f'("commentary" {text} {turn})? ("final" {text} | {bodies[OPENING]})'
