"""The grammar of an answer that has to call a tool, or whose calls have to fit their schemas."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from xrun.answer.forms.form import Form
from xrun.answer.rules import ANY_TEXT, Rules, pattern
from xrun.answer.schema import check_schema
from xrun.answer.tools import Tool
from xrun.answer.vocabulary import Vocabulary
from xrun.errors import UsageError, XrunWarning

_ANY_ARGUMENTS = {"type": "object"}
# Beside these, a key that the properties do not list may be needed.
_OTHER_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "minProperties", "const", "enum"}
_CALL_KEYS = '"(name|type|id|arguments|parameters)"'


class CallGrammar:
    """`required` says that the answer is calls alone. Otherwise only strict tools are held."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        form: Form,
        tools: Sequence[Tool],
        *,
        required: bool,
        several: bool,
    ) -> None:
        self._vocabulary, self._form = vocabulary, form
        self._required, self._several = required, several
        functions = [tool["function"] for tool in tools]
        self._schemas = {each["name"]: self._schema(each) for each in functions}
        self.held = {name for name, each in self._schemas.items() if each is not _ANY_ARGUMENTS}

    def __call__(self, after_reasoning: bool) -> str:
        rules, form = Rules(self._vocabulary.control_id), self._form
        bodies = form.grammar(rules, self._schemas, self._several)
        if not self._required:
            return rules.grammar(
                form.optional(rules, bodies) or self._text_and_calls(rules, bodies)
            )
        if form.bare:  # Spelling out a tag that the tokenizer lacks would gain nothing.
            bodies = {tag: x for tag, x in bodies.items() if not tag or rules.token_id(tag)}
        lead = r"/\n{1,2}/? " if after_reasoning else ""
        return rules.grammar(f"{lead}({form.required(rules, bodies, self._several)})")

    def _schema(self, function: Mapping[str, Any]) -> Mapping[str, Any]:
        strict = function.get("strict") is True
        if not (strict or self._required):
            return _ANY_ARGUMENTS
        schema = {**function["parameters"], "type": "object"}
        try:
            check_schema(schema)
            listed = schema.get("properties")
            if listed is not None and not schema.keys() & _OTHER_KEYS:
                # A key that the tool does not list is of no use to it, and could repeat for ever.
                unlisted = any(key not in listed for key in schema.get("required", ()))
                schema.setdefault("additionalProperties", unlisted)
            self._form.grammar(Rules(self._vocabulary.control_id), {"": schema}, several=False)
        except UsageError as error:
            if not strict:
                return _ANY_ARGUMENTS
            problem = f"The tool {function['name']!r} is strict. {str(error).splitlines()[0]}"
            if not self._required:  # Programs have always been able to offer such a tool.
                warnings.warn(f"{problem} It takes any arguments.", XrunWarning, stacklevel=1)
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
        others = self._vocabulary.control_ranges(but=tokens.values())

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
