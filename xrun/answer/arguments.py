"""Gives the arguments of a tool call the types that the tool's schema asks for."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any

_Options = list[str | tuple[int, int | None]]
_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_NO_VALUE = object()
_SOURCE = "<tool call>"
warnings.filterwarnings("ignore", module=_SOURCE)  # Python warns of escapes such as \d.


def typed(arguments: Mapping[str, Any], schema: Mapping[str, Any], as_text: bool) -> dict[str, Any]:
    """`as_text` says that the form writes every value as bare text.

    A value that cannot take its type stays as it was written, for the caller to refuse.
    """
    properties = schema.get("properties", {})
    result = {}
    for name, value in arguments.items():
        types = _types(properties.get(name, schema.get("additionalProperties")), schema, set())
        if isinstance(value, str) and (as_text or (types and "string" not in types)):
            value = _from_text(value, types)
        elif isinstance(value, int | float) and types - {"null"} == {"string"}:
            value = json.dumps(value)
        result[name] = value
    return result


def as_held(
    arguments: Mapping[str, Any], schema: Mapping[str, Any], as_text: bool
) -> dict[str, Any]:
    """The arguments that a grammar has held to the schema, and so are as `bare_options` says."""
    if not as_text:
        return dict(arguments)
    result, properties = typed(arguments, schema, as_text), schema.get("properties", {})
    for name in arguments.keys() & properties.keys():
        if bare_options(properties[name], schema) is None:
            result[name] = json.loads(arguments[name])
    return result


def bare_options(
    schema: object, root: Mapping[str, Any], known: dict[str, _Options | None] | None = None
) -> _Options | None:
    """The words, and the lengths of free text, that a value without quotes may be.

    None if only JSON can tell a value's type, or hold it to its schema.
    """
    if not isinstance(schema, Mapping):
        return None
    known, keys = {} if known is None else known, schema.keys() - _ANNOTATIONS
    if keys == {"$ref"}:
        reference = schema["$ref"]
        if reference not in known:  # Following a reference each time can take exponential work.
            known[reference] = None  # for a cycle
            known[reference] = bare_options(_target(reference, root), root, known)
        return known[reference]
    if keys == {"anyOf"}:
        parts = [bare_options(each, root, known) for each in schema["anyOf"]]
        options = dict.fromkeys(option for part in parts for option in part or ())
        return None if None in parts else list(options)
    types = _types(schema, root, set())
    if not types or types - {"string", "null"}:
        return None
    if keys - {"type"} in ({"enum"}, {"const"}):
        values = schema.get("enum", [schema.get("const")])
        words = ["null" if x is None else x for x in values if _NAMES.get(type(x)) in types]
        return None if "null" in values or any("parameter" in x for x in words) else [*words]
    if keys <= {"type", "minLength", "maxLength"}:
        most = schema.get("maxLength")
        lengths = int(schema.get("minLength", 0)), None if most is None else int(most)
        return [*["null"] * ("null" in types), *[lengths] * ("string" in types)]
    return None


def _from_text(text: str, types: set[str]) -> Any:
    if types == {"string"}:
        return text
    # Where text will do, `None` and `1_000` are more likely to be text than to be Python.
    value = _literal(text.strip(), python=bool(types) and "string" not in types)
    if isinstance(value, float) and value.is_integer() and "integer" in types:
        value = int(value)
    kind = _NAMES.get(type(value), "string")
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return value if fits and kind != "string" else text


def _literal(text: str, python: bool) -> Any:
    """Qwen3-Coder's template prints Python's `True` and `{'a': 1}`, so the model does too."""
    for as_python in (False, True) if python else (False,):
        try:
            value = (
                ast.literal_eval(ast.parse(text, _SOURCE, "eval"))
                if as_python
                else json.loads(text)
            )
            return json.loads(json.dumps(value, allow_nan=False))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return _NO_VALUE


def _types(schema: object, root: Mapping[str, Any], seen: set[str]) -> set[str]:
    """The JSON types that a schema allows, or none if it does not say."""
    if not isinstance(schema, Mapping):
        return set()
    if kind := schema.get("type"):
        return set(map(str, kind if isinstance(kind, list) else [kind]))
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        return {_NAMES.get(type(value), "string") for value in values}
    options = [
        option
        for key in ("anyOf", "oneOf", "allOf")
        if isinstance(schema.get(key), list)
        for option in schema[key]
    ]
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        options.append(_target(reference, root))
    return {kind for option in options for kind in _types(option, root, seen)}


def _target(reference: str, root: Mapping[str, Any]) -> object:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    return target
