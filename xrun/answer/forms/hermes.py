"""`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, of Qwen2.5, Qwen3 and SmolLM3."""

import re
from collections.abc import Mapping, Sequence

from xrun.answer.forms.form import (
    Form,
    Found,
    Schemas,
    Written,
    dumps,
    expect,
    object_rule,
    read_objects,
)
from xrun.answer.rules import Rules

OPENING, CLOSING = "<tool_call>", "</tool_call>"


class Hermes(Form):
    openings: tuple[str, ...] = (OPENING,)
    inner_tags = (CLOSING,)

    def fits(self, template: str) -> bool:
        return OPENING in template and bool(re.search(r'"arguments\\?":', template))

    def write(self, calls: Sequence[Written]) -> str:
        return "\n".join(f"{OPENING}\n{self._body(call)}\n{CLOSING}" for call in calls)

    def _body(self, call: Written) -> str:
        return dumps({"name": call["name"], "arguments": call["arguments"]})

    def read(self, text: str, opening: str, last: bool) -> Found:
        calls, end = read_objects(text)
        return Found(calls, expect(text, end, CLOSING))

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        return {OPENING: rf'"\n"? {object_rule(rules, schemas)} "\n"? {rules.tag(CLOSING)}'}

    def required(self, rules: Rules, bodies: Mapping[str, str], several: bool) -> str:
        call = f"{rules.tag(OPENING)} {bodies[OPENING]}"
        return rf'{call} ("\n" {call})*' if several else call
