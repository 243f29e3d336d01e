"""Llama 3's tool calls: `{"name": ..., "parameters": {...}}`, alone or after `<|python_tag|>`."""

from collections.abc import Sequence

from xrun.answer.grammar.rules import Rules, dumps
from xrun.answer.tool_parsers.base import ParsedCall, ToolParser
from xrun.answer.tool_parsers.cursor import Cursor, NoCallError, Parsing
from xrun.answer.tool_parsers.lenient_json import LenientJson

_OPENING = "<|python_tag|>"
_STARTS_LIKE_A_CALL = r'/\s*\{\s*"(name|type|id|arguments|parameters)"(?s:.*)/'


class Llama3Json(ToolParser):
    template_patterns = ("ipython", r'"parameters\\?":')
    openings = (_OPENING,)
    keeps_opening = False  # The tag also comes before code, and before calls of built-in tools.
    bare_start, constrained_bare_start = "{", '{"name"'

    def write(self, calls: Sequence[ParsedCall]) -> str:
        return "; ".join(dumps({"name": call.name, "parameters": call.arguments}) for call in calls)

    def parse(self, cursor: Cursor, opening: str) -> Parsing[list[ParsedCall]]:
        # With no tags to mark a call, {"name": "add"} or a call before prose may be an answer.
        calls = yield from LenientJson(cursor).calls(needs_arguments=True)
        if not (yield from cursor.at_end()):
            raise NoCallError
        return calls

    def call_rules(self, rules: Rules) -> dict[str, str]:
        # Leading white space has to be in the call's first terminal, or free text would take it.
        return {_OPENING: rules.repeated(rules.json_call("parameters", r"/\s{0,2}/"), '";"')}

    def only_calls(self, rules: Rules) -> str:
        calls = self.call_rules(rules)[_OPENING]
        return f"{rules.tag(_OPENING)}? {calls}" if rules.is_token(_OPENING) else calls

    def text_and_calls(self, rules: Rules) -> str:
        """An answer that starts like a call has to be one. Any other JSON is free text."""
        calls = self.call_rules(rules)
        segment, last_text = rules.free_text(calls)
        first_segment, only_text = rules.free_text(calls, f" & ~{_STARTS_LIKE_A_CALL}")
        return f"{calls[_OPENING]} | {first_segment} {segment}* {last_text} | {only_text}"
