"""Writes the grammar of calls. This runs in a sandbox, since a tool's schema decides its cost."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from xrun.answer.grammar.rules import ANY_TEXT, Rules, pattern
from xrun.answer.grammar.schema import AFTER_REASONING, check_enforceable, schema_text, within_size
from xrun.answer.tool_parsers.base import ToolParser
from xrun.errors import UsageError

_ANY_ARGUMENTS = {"type": "object"}
# Beside these, a key that the properties do not list may be needed.
_OTHER_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "minProperties", "const", "enum"}
_CALL_KEYS = '"(name|type|id|arguments|parameters)"'


@dataclass(frozen=True, eq=False)
class ControlTokens:
    ids: Mapping[str, int]  # by their spelling
    stop_ids: frozenset[int]

    def ranges(self, but: Iterable[int]) -> str:
        """Those that do not stop, as Lark lists them."""
        tokens = set(self.ids.values()) - self.stop_ids - set(but)
        firsts = sorted(token for token in tokens if token - 1 not in tokens)
        lasts = sorted(token for token in tokens if token + 1 not in tokens)
        return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


class CallOptions(NamedTuple):
    form: ToolParser
    required: bool
    several: bool
    text: bool  # may stand beside the calls, or in their place


class Written(NamedTuple):
    direct: str
    after_reasoning: str
    held: set[str]  # the tools whose arguments the grammar holds to their schemas
    problems: list[str]  # to warn of


def write_grammar(controls: ControlTokens, options: CallOptions, functions: str) -> Written:
    """`functions` is a JSON list."""
    return _Writer(controls, options).write(json.loads(functions))


class _Writer:
    def __init__(self, controls: ControlTokens, options: CallOptions) -> None:
        self._controls, self._problems = controls, list[str]()
        self._form, self._required, self._several, self._text = options

    def write(self, functions: Iterable[Mapping[str, Any]]) -> Written:
        schemas = {each["name"]: self._schema(each) for each in functions}
        held = {name for name, each in schemas.items() if each is not _ANY_ARGUMENTS}
        rules, form = Rules(self._controls.ids.get), self._form
        bodies = form.grammar(rules, schemas, self._several)
        if self._text:
            start = form.optional(rules, bodies) or self._text_and_calls(rules, bodies)
            grammar = within_size(rules.grammar(start))
            return Written(grammar, grammar, held, self._problems)
        if form.bare:  # Spelling out a tag that the tokenizer lacks would gain nothing.
            bodies = {tag: x for tag, x in bodies.items() if not tag or rules.token_id(tag)}
        calls = f"({form.required(rules, bodies, self._several)})"
        direct = within_size(rules.grammar(calls))
        return Written(direct, rules.grammar(AFTER_REASONING + calls), held, self._problems)

    def _schema(self, function: Mapping[str, Any]) -> Mapping[str, Any]:
        strict = function.get("strict") is True
        if not (strict or self._required):
            return _ANY_ARGUMENTS
        schema = {**function["parameters"], "type": "object"}
        try:
            check_enforceable(schema_text(schema))
            listed = schema.get("properties")
            if listed is not None and not schema.keys() & _OTHER_KEYS:
                # A key that the tool does not list is of no use to it, and could repeat for ever.
                unlisted = any(key not in listed for key in schema.get("required", ()))
                schema.setdefault("additionalProperties", unlisted)
            self._form.grammar(Rules(self._controls.ids.get), {"": schema}, several=False)
        except UsageError as error:
            if not strict:
                return _ANY_ARGUMENTS
            problem = f"The tool {function['name']!r} is strict. {str(error).splitlines()[0]}"
            if not self._required:  # Programs have always been able to offer such a tool.
                self._problems.append(f"{problem} It takes any arguments.")
                return _ANY_ARGUMENTS
            raise UsageError(
                f'{problem}\nCorrect that part, or take out "strict".',
                param="tools",
                code="invalid_value",
            ) from error
        return schema

    def _text_and_calls(self, rules: Rules, bodies: Mapping[str, str]) -> str:
        """Any text, in which whatever the reader would take for an opening leads to a call."""
        openings = self._form.openings
        spelt = "|".join(map(pattern, openings))
        free = f"{ANY_TEXT} & ~/(?s:.*)({spelt})(?s:.*)/"
        tokens = {tag: token for tag in openings if (token := rules.token_id(tag)) is not None}
        others = self._controls.ranges(but=tokens.values())

        def answer(allowed: str) -> tuple[str, str]:
            """Text that a token ends, a call included, and the text that ends the answer."""
            text = rules.terminal(f"({free}){allowed}")
            parts = [f"{text}? <[{token}]> {bodies[tag]}" for tag, token in tokens.items()]
            before = rules.terminal(ANY_TEXT + allowed)
            parts += [f"{rules.up_to(tag, before)} {bodies[tag]}" for tag in openings]
            return rules.either([*parts, f"{text}? <[{others}]>"] if others else parts), f"{text}?"

        part, end = answer("")
        if not self._form.bare:
            return f"{part}* {end}"
        # An answer in JSON is free as well, unless it starts as a call does.
        start = rf"\s*{pattern(self._form.bare)}\s*{_CALL_KEYS}"
        first, only = answer(f" & ~/{start}(?s:.*)/")
        return f"{bodies['']} | {first} {part}* {end} | {only}"
