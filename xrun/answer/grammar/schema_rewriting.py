"""What pydantic and zod write, put into the keywords that llguidance knows.

Whatever fits the result fits the original. A keyword with no such form stays, for llguidance to
refuse, and so does a malformed one.
"""

from collections.abc import Iterator
from itertools import combinations, count, islice, permutations, product
from types import NoneType
from typing import Any
from urllib.parse import unquote

from xrun.answer.grammar.schema_strings import FORMAT_PATTERNS, FORMATS, ZOD_TIME, without_lookahead

Schema = dict[str, Any]

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
)
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_MOVING = {"oneOf", "items", "propertyNames", "additionalProperties"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NOTES = {"title", "description", "default", "examples", "deprecated", "id", "$comment"}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_LARGEST = 9e18  # llguidance writes a number's bounds through 64-bit integers.
_MOST_LISTS = 1024
_MOST_BRANCHES = 256  # Each is compared with every other.


def rewrite(schema: Schema) -> None:
    """In place, so that a part which several references share changes for all of them."""
    document = _Document(schema)
    parts = list(document.parts())
    for part in parts:
        for key in ("discriminator", "deprecated"):  # Beside a cycle they would count as rules.
            part.pop(key, None)
        for key in _COUNTS:
            if isinstance(number := part.get(key), float) and number.is_integer():
                part[key] = int(number)
    document.separate_branches([part for part in parts if isinstance(part.get("oneOf"), list)])
    for part in parts:
        document.name_keys(part)
        document.list_sets(part)
    for part in parts:
        _respell_string(part)
        _clamp_bounds(part)
        if part.get("not") == {} or part.get("not") is True:
            _also(part, False, instead_of="not")


class _Document:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._targets: dict[int, Any] = {}  # by the id of the schema that refers to each

    def parts(self) -> Iterator[Schema]:
        waiting: list[tuple[Any, Schema]] = [(self._root, self._root)]
        seen = set()
        while waiting:
            part, base = waiting.pop()
            if not isinstance(part, dict) or id(part) in seen:
                continue
            seen.add(id(part))
            if isinstance(name := part.get("$id"), str) and not name.startswith("#"):
                base = part
            inner = [self._pin(part, base)]
            for key in _HOLD_SCHEMAS:
                inner += held if isinstance(held := part.get(key), list) else [held]
            for key in _NAME_SCHEMAS:
                inner += _mapping(part, key).values()
            waiting += [(each, base) for each in inner]
            yield part

    def _pin(self, part: Schema, base: Schema) -> Any:
        """What a part refers to. zod points into other parts, which may move, so it gets a name."""
        if not isinstance(pointer := part.get("$ref"), str):
            return None
        start, *steps = unquote(pointer).split("/")
        if start != "#":
            return None
        target: Any = base
        try:
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
        self._targets[id(part)] = target
        if _MOVING & {*steps} and isinstance(named := base.setdefault("$defs", {}), dict):
            name = next(n for at in count() if named.get(n := f"shared{at}", target) is target)
            named[name], part["$ref"] = target, f"#/$defs/{name}"
        return target

    def _leaves(self, schema: Any) -> list[Schema]:
        """Schemas, of which every value of this one fits at least one."""
        leaves: list[Schema] = []
        waiting, seen = [schema], set()
        while waiting:
            part = waiting.pop()
            if not isinstance(part, dict):
                leaves.append({})
            elif id(part) not in seen:
                seen.add(id(part))
                branches = part.get("oneOf", part.get("anyOf"))
                if id(part) in self._targets:
                    waiting.append(self._targets[id(part)])
                elif isinstance(branches, list):
                    waiting += reversed(branches)
                else:
                    leaves.append(part)
        return leaves

    def _values(self, schema: Any) -> list[Any] | None:
        """Scalars that include all its values, if it lists them."""
        values: list[Any] = []
        for leaf in self._leaves(schema):
            listed = [leaf["const"]] if "const" in leaf else leaf.get("enum")
            if listed is None and leaf.get("type") in ("boolean", "null"):
                listed = [None] if leaf["type"] == "null" else [False, True]
            if not isinstance(listed, list) or any(isinstance(x, dict | list) for x in listed):
                return None
            values += listed
        return values

    def separate_branches(self, unions: list[Schema]) -> None:
        """A oneOf is an anyOf where no value fits two branches, if need be by requiring a tag."""
        plans = [self._tags_to_require(union) for union in unions]
        for union, plan in zip(unions, plans, strict=True):
            # llguidance judges the other unions, and must see their branches as they were.
            if plan is not None and not (plan and None in plans):
                for leaf, tag in plan:
                    if tag not in (required := leaf.setdefault("required", [])):
                        required.append(tag)
                union["anyOf"] = union.pop("oneOf")

    def _tags_to_require(self, union: Schema) -> list[tuple[Schema, str]] | None:
        branches = [self._leaves(branch) for branch in union["oneOf"]]
        if "anyOf" in union or sum(map(len, branches)) > _MOST_BRANCHES:
            return None
        tags = {id(leaf): self._tags(leaf) for branch in branches for leaf in branch}
        plan = []
        for a, b in (pair for both in combinations(branches, 2) for pair in product(*both)):
            if _types_differ(a, b):
                continue
            ours, theirs = tags[id(a)], tags[id(b)]
            telling = [key for key in ours if key in theirs and ours[key].isdisjoint(theirs[key])]
            if not telling:
                return None
            if not any(key in leaf.get("required", ()) for key in telling for leaf in (a, b)):
                plan += [(a, telling[0]), (b, telling[0])]
        return plan

    def _tags(self, leaf: Schema) -> dict[str, set[Any]]:
        if leaf.get("type") != "object" or not isinstance(leaf.get("required", []), list):
            return {}
        listed = {key: self._values(each) for key, each in _mapping(leaf, "properties").items()}
        return {key: set(values) for key, values in listed.items() if values is not None}

    def name_keys(self, part: Schema) -> None:
        """propertyNames becomes properties or patternProperties."""
        if "propertyNames" not in part or (rules := self._key_rules(part["propertyNames"])) is None:
            return
        names = [name for rule in rules if isinstance(rule, list) for name in rule]
        patterns = [rule for rule in rules if isinstance(rule, str)]
        if "" in patterns:
            del part["propertyNames"]
            return
        alone = not part.keys() & {"properties", "patternProperties"}
        value = part.get("additionalProperties", True) if alone else True
        keys: Schema = {"properties": dict.fromkeys(names, value), "additionalProperties": False}
        if patterns:
            keys["patternProperties"] = {"|".join(patterns): value}
        if alone:
            del part["propertyNames"]
            part.update(keys)
        else:
            _also(part, keys, instead_of="propertyNames")

    def _key_rules(self, schema: Any, depth: int = 0) -> list[list[str] | str] | None:
        """The alternatives for a key: each is a list of names, or a pattern."""
        if not isinstance(schema, dict) or depth > 4:
            return [""] if schema is True else None
        rules = {key: each for key, each in schema.items() if key not in _NOTES}
        if rules.pop("type", "string") != "string":
            return None
        form = rules.pop("format", None)
        if isinstance(form, str) and form in FORMAT_PATTERNS and not rules:
            return [FORMAT_PATTERNS[form]]
        match rules:
            case {"$ref": _, **rest} if not rest:
                return self._key_rules(self._targets.get(id(schema)), depth + 1)
            case {"anyOf": list(branches), **rest} if not rest:
                found = [self._key_rules(branch, depth + 1) for branch in branches]
                return None if None in found else [x for each in found for x in each or ()]
            case {"enum": list(names), **rest} if not rest and {*map(type, names)} == {str}:
                return [names]
            case {"const": str(name), **rest} if not rest:
                return [[name]]
            case {"pattern": str(pattern), **rest} if not rest:
                return [pattern]
        if rules.keys() - {"minLength", "maxLength"} or {*map(type, rules.values())} - {int}:
            return None
        least, most = rules.get("minLength", 0), rules.get("maxLength", "")
        return [rf"^[\s\S]{{{least},{most}}}$" if rules else ""]

    def list_sets(self, part: Schema) -> None:
        """uniqueItems over a few values becomes an enum of lists: in any order, or else in one."""
        least, most = part.get("minItems", 0), part.get("maxItems", _MOST_LISTS)
        if part.get("uniqueItems") is False or ("uniqueItems" in part and most in (0, 1)):
            del part["uniqueItems"]
        if part.get("uniqueItems") is not True or part.get("type") != "array":
            return
        values = None if part.keys() & {"prefixItems", "enum"} else self._values(part.get("items"))
        if values is None or not (isinstance(least, int) and isinstance(most, int)):
            return
        values = list(dict.fromkeys(values))
        sizes = range(max(least, 0), min(most, len(values)) + 1)
        for arrange in (permutations, combinations):
            every = (list(each) for size in sizes for each in arrange(values, size))
            if len(lists := list(islice(every, _MOST_LISTS + 1))) <= _MOST_LISTS:
                del part["uniqueItems"]
                part["enum"] = lists
                if self._only_lists(part["items"]):
                    del part["items"]  # Comparing it with every list would take seconds.
                return

    def _only_lists(self, schema: Any, depth: int = 0) -> bool:
        """Whether each of its `_values` fits it."""
        if not isinstance(schema, dict) or depth > 4:
            return False
        rules = schema.keys() - _NOTES
        if rules in ({"$ref"}, {"anyOf"}):
            inner = schema.get("anyOf") or [self._targets.get(id(schema))]
            return all(self._only_lists(each, depth + 1) for each in inner)
        kinds = {_TYPES[type(value)] for value in self._values(schema) or ()}
        fitting = "type" not in rules or [*kinds] == [schema["type"]]
        return fitting and rules - {"type"} in (set(), {"enum"}, {"const"})


def _respell_string(part: Schema) -> None:
    if part.get("format") == "time" and str(part.get("pattern")).startswith(ZOD_TIME):
        del part["format"]
    if isinstance(form := part.get("format"), str) and form not in FORMATS:
        del part["format"]  # In JSON Schema a format only annotates.
        if form in FORMAT_PATTERNS:
            part.setdefault("pattern", FORMAT_PATTERNS[form])
        elif form == "ipvanyaddress":
            _also(part, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    if isinstance(part.get("pattern"), str) and isinstance(part.get("allOf", []), list):
        part["pattern"], *others = without_lookahead(part["pattern"])
        for other in others:
            _also(part, {"pattern": other})


def _clamp_bounds(part: Schema) -> None:
    if part.get("type") == "integer":
        return
    for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        if isinstance(bound := part.get(key), int | float):
            part[key] = max(bound, -_LARGEST) if key.endswith("inimum") else min(bound, _LARGEST)


def _types_differ(a: Schema, b: Schema) -> bool:
    kinds = ["number" if leaf.get("type") == "integer" else leaf.get("type") for leaf in (a, b)]
    return all(isinstance(kind, str) for kind in kinds) and kinds[0] != kinds[1]


def _also(part: Schema, rule: Schema | bool, instead_of: str = "") -> None:
    if isinstance(rules := part.setdefault("allOf", []), list):
        rules.append(rule)
        if instead_of:
            del part[instead_of]


def _mapping(part: Schema, key: str) -> Schema:
    return value if isinstance(value := part.get(key), dict) else {}
