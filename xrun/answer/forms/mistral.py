"""`[TOOL_CALLS]` before a JSON list of calls, or in later models before each `NAME[ARGS]{...}`."""

import re
from collections.abc import Mapping, Sequence

from xrun.answer.forms.form import (
    Form,
    Found,
    NoCallError,
    Schemas,
    UnfinishedError,
    Written,
    dumps,
    expect,
    list_rule,
    object_rule,
    read_json,
    read_list,
)
from xrun.answer.rules import Rules, literal

_OPENING, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"\s*([^\s\[{]*)")


class Mistral(Form):
    """It reads both forms, as vLLM's parser of this name does."""

    openings = (_OPENING,)
    inner_tags = (_ID, _ARGUMENTS)

    def fits(self, template: str) -> bool:
        return _OPENING in template

    def write(self, calls: Sequence[Written]) -> str:
        return _OPENING + dumps([{"name": x["name"], "arguments": x["arguments"]} for x in calls])

    def read(self, text: str, opening: str, last: bool) -> Found:
        name, at = _word(text, 0)
        if not name:
            return read_list(text)
        if _ID.startswith(text[at:]):
            raise UnfinishedError
        if text.startswith(_ID, at):
            _, at = _word(text, at + len(_ID))
        if not text.startswith("{", at):
            at = expect(text, at, _ARGUMENTS)
        arguments, end = read_json(text, at, "{")
        return Found([{"name": name, "arguments": arguments}], end)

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


def _word(text: str, at: int) -> tuple[str, int]:
    if not (word := _WORD.match(text, at)):
        raise NoCallError
    return word[1], word.end()
