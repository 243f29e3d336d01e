"""A tag before a JSON list of calls, of Granite 3."""

from collections.abc import Sequence

from xrun.answer.grammar.rules import Rules, literal
from xrun.answer.tool_parsers.base import (
    Schemas,
    ToolParser,
    Written,
    dumps,
    list_rule,
    object_rule,
    read_calls,
)
from xrun.answer.tool_parsers.cursor import Cursor, Reading
from xrun.answer.tool_parsers.values import Values

# The template asks for the first. Granite 3.1 spells out the second, and puts the name last.
_ASKED, _WRITTEN = "<|tool_call|>", "<tool_call>"


class Granite(ToolParser):
    openings = (_ASKED, _WRITTEN)

    def fits(self, template: str) -> bool:
        return _ASKED in template

    def write(self, calls: Sequence[Written]) -> str:
        return _WRITTEN + dumps([{"arguments": x["arguments"], "name": x["name"]} for x in calls])

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        return read_calls(Values(cursor, self.openings))

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        head = literal('{"arguments": ')
        tails = {name: literal(f', "name": {dumps(name)}}}') for name in schemas}
        name_last = [f"{head} {rules.json(each)} {tails[name]}" for name, each in schemas.items()]
        call = rules.either([object_rule(rules, schemas), *name_last])
        return dict.fromkeys(self.openings, list_rule(call, several))
