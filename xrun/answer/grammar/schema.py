"""A JSON Schema, checked and written as a grammar for llguidance."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from xrun.answer.grammar.bounded import Bounded, root
from xrun.answer.grammar.schema_rewriting import rewrite
from xrun.errors import UsageError
from xrun.io.sandbox import Quota

# Compiling takes time with the square of an object's properties.
MAX_PROPERTIES = 5000
_LONGEST_GRAMMAR = 2**24  # characters. Its text is kept in the main process.
# Models are trained to leave a blank line after their reasoning, so there they may.
AFTER_REASONING = r"/\n{1,2}/? "
# No white space is left to the model, so it cannot run on in it. These options also replace any
# in the schema, some of which would let an invalid answer through.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A schema with none of these at its top allows nearly any JSON.
_KEYWORDS = {
    "$schema",
    "type",
    "properties",
    "required",
    "items",
    "prefixItems",
    "enum",
    "const",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "pattern",
    "format",
}
# Why a keyword was not rewritten, and what to do.
_CAUSES = {
    "uniqueItems": (
        "uniqueItems needs items from a short enum, as a grammar cannot remember others",
        "Ask for a list in place of the set, and drop its repeats afterwards.",
    ),
    "propertyNames": (
        "propertyNames can only list strings, or give either a pattern or a length",
        "Simplify the keys, or ask for a list of pairs.",
    ),
    "oneOf": (
        "a value might fit two branches of a oneOf",
        "Give each branch a property with a const of its own, or use anyOf.",
    ),
}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The body of a Lark rule for JSON that fits an enforceable schema. Call it in a sandbox."""
    return f"%json {_rewritten(json.dumps(dict(schema), allow_nan=False))}"


@cache  # A tool's schema is checked and then written. This ends with the sandbox.
def _rewritten(text: str) -> str:
    schema = json.loads(text)
    rewrite(schema)
    return json.dumps(schema | {"x-guidance": _OPTIONS})


def to_grammar(schema: Mapping[str, Any], lead: str = "") -> str:
    """`lead` is what comes before the JSON, as Lark."""
    return _grammar(_checked_rule(schema_text(schema)), lead)


def _grammar(rule: str, lead: str = "") -> str:
    return f"start: {lead}answer\nanswer: {rule}"


def check_schema(schema: Mapping[str, Any]) -> None:
    _checked_rule(schema_text(schema))


@Bounded  # Every request and every row of a batch brings its schema again.
def _checked_rule(quota: Quota, text: str) -> str:
    return root().fork().call(quota, check_enforceable, text)


def schema_text(schema: Mapping[str, Any]) -> str:
    """Its JSON, after those checks whose cost is linear."""
    # Unknown keywords mean nothing in a schema, so the wrapper would allow any JSON at all.
    for key in ("json_schema", "schema"):
        if isinstance(schema.get(key), Mapping):
            raise UsageError(f'The schema is in a wrapper. Give only what is under "{key}".')
    if schema and not schema.keys() & _KEYWORDS:
        raise UsageError(
            "The schema has no keyword that limits the answer, so it is probably an example or a "
            'tool.\nWrite a JSON Schema, such as {"type": "object", "properties": {...}}.'
        )
    try:
        return json.dumps(dict(schema), allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The schema is not plain JSON: {error}.") from error


def check_enforceable(text: str) -> str:
    """Return its `json_rule`. Call it in a sandbox."""
    from llguidance import LLMatcher

    objects: list[dict[str, Any]] = []

    def note(value: dict[str, Any]) -> dict[str, Any]:
        objects.append(value)
        return value

    json.loads(_rewritten(text), object_hook=note)
    if (count := _count_properties(objects)) > MAX_PROPERTIES:
        raise UsageError(
            f"The schema has {count:,} properties, and the limit is {MAX_PROPERTIES:,}.\n"
            "Split it, or describe keys of one kind with additionalProperties."
        )
    rule = within_size(json_rule(json.loads(text)))
    _, problems = LLMatcher.validate_grammar_with_warnings(_grammar(rule))
    if problems:
        raise refusal(problems[0])
    if any(map(_counts_free_keys, objects)):
        raise refusal("minProperties is above the count of required keys, and a key could repeat")
    return rule


def _count_properties(objects: list[dict[str, Any]]) -> int:
    """llguidance makes a property of a name that is only in `required`, at the same cost."""
    listed: list[str] = []
    required: set[str] = set()
    for each in objects:
        if isinstance(each.get("properties"), dict):
            listed += each["properties"]
        if isinstance(each.get("required"), list):
            required.update(name for name in each["required"] if isinstance(name, str))
    return len(listed) + len(required.difference(listed))


def within_size(grammar: str) -> str:
    if len(grammar) > _LONGEST_GRAMMAR:
        raise refusal(f"its grammar is over the limit of {_LONGEST_GRAMMAR:,} characters")
    return grammar


def _counts_free_keys(schema: Mapping[str, Any]) -> bool:
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(required) if isinstance(required, list) else 0
    return (
        isinstance(least, int)
        and least > named + 1
        and (schema.get("additionalProperties") is not False or "patternProperties" in schema)
    )


def refusal(problem: str) -> UsageError:
    cause, fix = summary(problem), "Correct that part, or take it out."
    if cause.startswith(("Unimplemented keys", "oneOf")):
        cause, fix = next((why for key, why in _CAUSES.items() if key in cause), (cause, fix))
    return UsageError(f"The schema cannot be enforced: {cause}.\n{fix}")


def summary(problem: str) -> str:
    """llguidance's message, without the grammar that it quotes."""
    first, *rest = problem.strip().splitlines() or [""]
    parts = [re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", first)]
    # The cause of a bad pattern comes some lines later.
    parts += [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return " ".join(parts)[:300].rstrip(".:")
