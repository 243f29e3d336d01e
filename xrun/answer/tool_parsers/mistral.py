"""`[TOOL_CALLS]` before a JSON list of calls, or in later models before each `NAME[ARGS]{...}`."""

import re
from collections.abc import Mapping, Sequence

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

_OPENING, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"[^\s\[{(]*")


class Mistral(ToolParser):
    """It reads both forms, as vLLM's parser of this name does."""

    openings = (_OPENING,)
    inner_tags = (_ID, _ARGUMENTS)

    def fits(self, template: str) -> bool:
        return _OPENING in template

    def write(self, calls: Sequence[Written]) -> str:
        return _OPENING + dumps([{"name": x["name"], "arguments": x["arguments"]} for x in calls])

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        values = Values(cursor, self.openings)
        yield from cursor.space()
        name = yield from cursor.run(_WORD)
        if not name:
            return (yield from read_calls(values))
        if (yield from cursor.skip(_ID)):
            yield from cursor.space()
            yield from cursor.run(_WORD)
        marked = yield from cursor.skip(_ARGUMENTS)
        if marked and (yield from values.is_over()):
            return [{"name": name, "arguments": {}}]
        return [{"name": name, "arguments": (yield from values.outermost())}]

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        return {_OPENING: list_rule(object_rule(rules, schemas), several)}


class MistralArgs(Mistral):
    def fits(self, template: str) -> bool:
        return _OPENING in template and _ARGUMENTS in template

    def write(self, calls: Sequence[Written]) -> str:
        return "".join(f"{_OPENING}{x['name']}{_ARGUMENTS}{dumps(x['arguments'])}" for x in calls)

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        tag = rules.tag(_ARGUMENTS)
        calls = (f"{literal(name)} {tag} {rules.json(each)}" for name, each in schemas.items())
        return {_OPENING: rules.either(calls)}

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        return f"({super().required(rules, bodies, several)})" + "+" * several
