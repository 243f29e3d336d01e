"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, of Qwen2.5, Qwen3 and SmolLM3."""

import re
from collections.abc import Mapping, Sequence

from xrun.answer.grammar.rules import Rules
from xrun.answer.tool_parsers.base import (
    Schemas,
    ToolParser,
    Written,
    dumps,
    object_rule,
    read_calls,
)
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Reading
from xrun.answer.tool_parsers.values import Values

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_FENCE = "```"


class Hermes(ToolParser):
    openings: tuple[str, ...] = (OPENING,)
    inner_tags = (CLOSING,)
    closing = CLOSING

    def fits(self, template: str) -> bool:
        return OPENING in template and bool(re.search(r'"arguments\\?":', template))

    def write(self, calls: Sequence[Written]) -> str:
        return "\n".join(f"{OPENING}\n{self._body(call)}\n{CLOSING}" for call in calls)

    def _body(self, call: Written) -> str:
        return dumps({"name": call["name"], "arguments": call["arguments"]})

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        values = Values(cursor, (OPENING, CLOSING))
        fenced = yield from cursor.skip(_FENCE)
        if fenced:
            yield from cursor.skip("json")
        calls = yield from read_calls(values)
        if fenced:
            yield from cursor.skip(_FENCE)
        if not (yield from values.is_over()):
            raise NoCallError
        yield from cursor.skip(CLOSING)
        return calls

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        return {OPENING: rf'"\n"? {object_rule(rules, schemas)} "\n"? {rules.tag(CLOSING)}'}

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        call = f"{rules.tag(OPENING)} {bodies[OPENING]}"
        return rf'{call} ("\n" {call})*' if several else call
