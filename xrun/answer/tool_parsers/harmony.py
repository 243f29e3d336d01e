"""gpt-oss's tool calls: a Harmony message to `functions.NAME`, whose text is the arguments."""

import re
from collections.abc import Sequence

from xrun.answer.grammar.rules import ANY_TEXT, Rules, dumps
from xrun.answer.tool_parsers.base import ParsedCall, ToolParser
from xrun.answer.tool_parsers.cursor import Cursor, Parsing
from xrun.answer.tool_parsers.lenient_json import LenientJson

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
OPENING = f"{CHANNEL}commentary to=functions."
_NAME = re.compile(r"[^\s<]*")


class Harmony(ToolParser):
    """gpt-oss's tool parser.

    Its grammars start after `<|channel|>`, since `AnswerConstraint` forces the tokens up to there.
    """

    template_patterns = (r"<\|channel\|>", r"functions\.")
    openings, inner_tags = (OPENING,), (MESSAGE,)

    def write(self, calls: Sequence[ParsedCall]) -> str:
        return "".join(f"{OPENING}{call.name}{MESSAGE}{dumps(call.arguments)}" for call in calls)

    def parse(self, cursor: Cursor, opening: str) -> Parsing[list[ParsedCall]]:
        json = LenientJson(cursor, self.openings)
        name = yield from cursor.run(_NAME)
        yield from cursor.expect(MESSAGE)
        if (yield from json.is_over()):
            return [ParsedCall(name, {})]
        return [ParsedCall(name, (yield from json.outer_object()))]

    def call_rules(self, rules: Rules) -> dict[str, str]:
        content_type = f'{rules.tag("<|constrain|>")} "json" {rules.tag(MESSAGE)}'
        calls = (
            f"{dumps(f'commentary to=functions.{name} ')} {content_type} {rules.json(schema)}"
            for name, schema in rules.tools.items()
        )
        return {OPENING: rules.either(calls)}

    def only_calls(self, rules: Rules) -> str:
        return self.call_rules(rules)[OPENING]

    def text_and_calls(self, rules: Rules) -> str:
        text = f"{rules.tag(MESSAGE)} {rules.terminal(ANY_TEXT)}?"
        next_header = f'{rules.tag(END)} {rules.tag(START)} "assistant" {rules.tag(CHANNEL)}'
        return f'("commentary" {text} {next_header})? ("final" {text} | {self.only_calls(rules)})'
