"""`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`."""

import re
from collections.abc import Mapping
from typing import Any

from xrun.answer.arguments import bare_options
from xrun.answer.forms.form import (
    Found,
    NoCallError,
    Schemas,
    UnfinishedError,
    Written,
    dumps,
    expect,
    skip_space,
)
from xrun.answer.forms.hermes import CLOSING, OPENING, Hermes
from xrun.answer.forms.parameters import alone, listed_parameters, of_length
from xrun.answer.rules import Rules, literal, without

_FUNCTION, _END = "<function=", "</function>"
_NAME = re.compile(r"([^>\n]*)(>?)")
# Values are not escaped, so a closing tag counts only before the next parameter or the end.
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
_VALUE_END = literal("\n</parameter>\n")


class Qwen3Coder(Hermes):
    openings = (OPENING, _FUNCTION)  # The model often leaves out the first.
    values_are_text = True

    def fits(self, template: str) -> bool:
        return OPENING in template and "<parameter=" in template

    def _body(self, call: Written) -> str:
        texts = {k: v if isinstance(v, str) else dumps(v) for k, v in call["arguments"].items()}
        parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
        return f"{_FUNCTION}{call['name']}>\n{parameters}{_END}"

    def read(self, text: str, opening: str, last: bool) -> Found:
        name = _NAME.match(text, expect(text, 0, _FUNCTION) if opening == OPENING else 0)
        if not (name and name[2]):
            raise UnfinishedError if name and name.end() == len(text) else NoCallError
        expect(text, name.end(), "<")
        # A value may hold the closing tags, so the call ends at the first that make it whole.
        for end in re.finditer(_END, text):
            if (arguments := _arguments(text[name.end() : end.start()])) is None:
                continue
            calls: list[Written] = [{"name": name[1].strip(), "arguments": arguments}]
            try:
                return Found(calls, expect(text, end.end(), CLOSING))
            except UnfinishedError:
                if not last:
                    raise
                return Found(calls, len(text))
            except NoCallError:
                if opening != OPENING:
                    return Found(calls, end.end())
        raise UnfinishedError

    def grammar(self, rules: Rules, schemas: Schemas, several: bool) -> dict[str, str]:
        function = rules.either(
            f"{literal(name + '>' + chr(10))} {_parameters(rules, schema)} {literal(_END)}"
            for name, schema in schemas.items()
        )
        closing = rf'"\n" {rules.tag(CLOSING)}'
        return {
            OPENING: rf'"\n"? {literal(_FUNCTION)} {function} {closing}',
            _FUNCTION: f"{function} ({closing})?",
        }


def _arguments(body: str) -> dict[str, str] | None:
    arguments, at = {}, 0
    while skip_space(body, at) < len(body):
        parameter = _PARAMETER.match(body, at)
        # A parameter that was never closed would swallow the next one.
        if not parameter or re.search("^<parameter=", parameter[2], re.MULTILINE):
            return None
        arguments[parameter[1].strip()], at = parameter[2], parameter.end()
    return arguments


def _parameters(rules: Rules, schema: Mapping[str, Any]) -> str:
    properties, required = listed_parameters(schema)
    if not properties and schema.get("additionalProperties", True) is True:
        return rf'("<parameter=" /[^<>\s]+/ ">\n" {_value(rules, {"type": "string"}, schema)})*'
    return " ".join(
        f"({literal(f'<parameter={name}>' + chr(10))} {_value(rules, each, schema)})"
        + "?" * (name not in required)
        for name, each in properties.items()
    )


def _value(rules: Rules, schema: object, root: Mapping[str, Any]) -> str:
    """With its closing tag, which has to be in the same terminal to end free text."""
    if (options := bare_options(schema, root)) is None:
        return f"{rules.json(alone(schema, root))} {_VALUE_END}"
    texts = [
        literal(option)
        if isinstance(option, str)
        else f"({of_length(*option)} & {without('</parameter>')} & {without('<parameter=')})"
        for option in options
    ]
    return rules.terminal(f"({' | '.join(texts)}) {_VALUE_END}")
