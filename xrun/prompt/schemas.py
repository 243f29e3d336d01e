"""JSON Schema's structure, and two respellings that leave its meaning alone."""

from collections.abc import Iterator
from typing import Any

DEFINITIONS = ("$defs", "definitions")
# The keywords that hold schemas: by name, and alone or in a list.
BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)
UNNAMED = (
    *("items", "prefixItems", "contains", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
)
_MOST_COPIES = 2000  # of a definition's nodes. Nested references can double at each level.
_DEEPEST = 32


def children(keyword: str, value: object) -> Iterator[tuple[str | None, Any]]:
    """The schemas under a keyword, each with its name if it has one."""
    if keyword in BY_NAME and isinstance(value, dict):
        yield from value.items()
    elif keyword in UNNAMED and isinstance(value, list):
        yield from ((None, each) for each in value)
    elif keyword in UNNAMED and isinstance(value, dict):
        yield None, value


def with_children(value: object, found: list[tuple[str | None, Any]]) -> Any:
    """The inverse of `children`: a keyword's value, of the same form, that holds `found`."""
    if isinstance(value, list):
        return [child for _, child in found]
    name, first = found[0]
    return first if name is None else dict(found)


def inlined(root: dict[str, Any]) -> dict[str, Any]:
    """References give way to their definitions. Those stay if a reference does, as in a cycle."""
    targets = {
        f"#/{keyword}/{name}": target
        for keyword in DEFINITIONS
        for name, target in children(keyword, root.get(keyword))
        if isinstance(target, dict)
    }
    copies, is_whole = 0, True

    def visit(node: Any, within: tuple[str, ...], depth: int) -> Any:
        nonlocal copies, is_whole
        if not isinstance(node, dict):
            return node
        if depth > _DEEPEST:
            is_whole = False
            return node
        copies += bool(within)
        if isinstance(reference := node.get("$ref"), str):
            beside = {key: value for key, value in node.items() if key != "$ref"}
            target = targets.get(reference)
            if target is not None and reference not in within and copies < _MOST_COPIES:
                return visit(target | beside, (*within, reference), depth + 1)
            is_whole = False
        changed = dict(node)
        for keyword, value in node.items():
            found = [(name, visit(x, within, depth + 1)) for name, x in children(keyword, value)]
            if found:
                changed[keyword] = with_children(value, found)
        return changed

    definitions = {key: root[key] for key in DEFINITIONS if key in root}
    whole: dict[str, Any] = visit({k: v for k, v in root.items() if k not in definitions}, (), 0)
    return whole if is_whole else whole | definitions


def unwrapped(node: dict[str, Any], keyword: str) -> dict[str, Any]:
    """A choice of one schema becomes that schema, and a choice of it or null becomes `nullable`."""
    beside = {key: value for key, value in node.items() if key != keyword}
    match node[keyword]:
        case [dict(only)]:
            return only | beside
        case [dict(only), {"type": "null"}] | [{"type": "null"}, dict(only)] if keyword != "allOf":
            return only | beside | {"nullable": True}
    return node
