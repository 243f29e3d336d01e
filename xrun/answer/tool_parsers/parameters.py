"""For the forms whose grammars spell out each parameter."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from xrun.answer.grammar.rules import ANY_TEXT
from xrun.answer.grammar.schema import refusal

# Each parameter has a rule of its own, and so nothing can bind two of them together.
_ACROSS_PARAMETERS = {
    *("$ref", "allOf", "anyOf", "oneOf", "const", "enum", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"),
}


def listed_parameters(schema: Mapping[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
    """The properties that may be given, and the names of those that must."""
    properties, required = schema.get("properties", {}), schema.get("required", ())
    if across := sorted(schema.keys() & _ACROSS_PARAMETERS):
        raise refusal(f"this model's calls cannot be held to {across[0]} at the top")
    if unlisted := [name for name in required if name not in properties]:
        raise refusal(f"{unlisted[0]!r} is required, but is not among the properties")
    return {name: each for name, each in properties.items() if each is not False}, required


def of_length(least: int, most: int | None) -> str:
    if (least, most) == (0, None):
        return ANY_TEXT
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def alone(schema: object, root: Mapping[str, Any]) -> dict[str, Any]:
    """A part of a schema, with what its references lead to."""
    part = dict(schema) if isinstance(schema, Mapping) else {}
    if '"$ref": "#' not in json.dumps(part):
        return part
    whole = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    text = json.dumps(part | {"$defs": {"root": whole}})
    moved: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved
