"""Hermes tool calls, as Qwen3 writes them: `<tool_call>{"name": ..., ...}</tool_call>`."""

from collections.abc import Sequence

from xrun.answer.grammar.rules import Rules, dumps
from xrun.answer.tool_parsers.base import ParsedCall, ToolParser
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Parsing
from xrun.answer.tool_parsers.lenient_json import LenientJson

OPENING, CLOSING = "<tool_call>", "</tool_call>"


class Hermes(ToolParser):
    template_patterns = (OPENING, r'"arguments\\?":')
    openings: tuple[str, ...] = (OPENING,)
    closing = CLOSING
    separator = r'"\n"'

    def write(self, calls: Sequence[ParsedCall]) -> str:
        return "\n".join(f"{OPENING}\n{self._write_body(call)}\n{CLOSING}" for call in calls)

    def _write_body(self, call: ParsedCall) -> str:
        return dumps({"name": call.name, "arguments": call.arguments})

    def parse(self, cursor: Cursor, opening: str) -> Parsing[list[ParsedCall]]:
        json = LenientJson(cursor, (OPENING, CLOSING))
        fenced = yield from cursor.skip("```")
        if fenced:
            yield from cursor.skip("json")
        calls = yield from json.calls()
        if fenced:
            yield from cursor.skip("```")
        if not (yield from json.is_over()):
            raise NoCallError
        yield from cursor.skip(CLOSING)
        return calls

    def call_rules(self, rules: Rules) -> dict[str, str]:
        return {OPENING: rf'"\n"? {rules.json_call()} "\n"? {rules.tag(CLOSING)}'}
