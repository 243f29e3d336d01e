"""`{"name": ..., "parameters": {...}}`, as all of Llama 3's answer or after `<|python_tag|>`."""

import re
from collections.abc import Sequence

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

_OPENING = "<|python_tag|>"


class Llama3Json(ToolParser):
    openings = (_OPENING,)
    bare = "{"
    shows_opening = False  # It also stands before code, and before calls of built-in tools.

    def fits(self, template: str) -> bool:
        return "ipython" in template and bool(re.search(r'"parameters\\?":', template))

    def write(self, calls: Sequence[Written]) -> str:
        return "; ".join(dumps({"name": x["name"], "parameters": x["arguments"]}) for x in calls)

    def read(self, cursor: Cursor, opening: str) -> Reading[list[Written]]:
        # Without tags, {"name": "add"} may as well be an answer, and so may a call before prose.
        calls = yield from read_calls(Values(cursor), needs_arguments=True)
        if not (yield from cursor.at_end()):
            raise NoCallError
        return calls

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        # Free text would take white space that stood alone, and leave no way into a call.
        call = object_rule(rules, schemas, "parameters", lead=r"/\s{0,2}/")
        return dict.fromkeys(("", _OPENING), f'{call} (";" {call})*' if several else call)
