"""Rewrites tools so that a template shows all that their schemas say.

A keyword is shown if another value for it gives another prompt. That is probed with a small
stand-in for the keyword and the schemas around it, so tools of like shapes share their probes.
What is not shown, or makes the template fail, is written as JSON into the nearest description.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from xrun.prompt.escaping import MARK
from xrun.prompt.schemas import BY_NAME, DEFINITIONS, children, inlined, unwrapped, with_children

Schema = dict[str, Any]

_DEEPEST = 8  # Below this, a keyword is probed as a whole.
# One request's work, in characters of stand-ins. What remains is taken to be hidden.
_MOST_WORK, _RENDERING_COST = 2**25, 32
_KEPT_EFFECTS = 10_000
_LONGEST_TYPE = 100
# gpt-oss's template hides an array's items if they take over 50 characters, as real ones do.
_NAME = "name_" * 12
_CHILD = {"type": "string", "description": "a"}
_OTHER_CHILD = {"type": "boolean", "description": "b"}
# These say nothing about how to call a tool. Generators add them to every schema.
_LABELS = ("$schema", "$id", "$comment", "title")
_IMPLIED = {"additionalProperties": False, "nullable": False, "required": [], "properties": {}}


class Effect(Enum):
    SHOWN = auto()
    HIDDEN = auto()
    FAILS = auto()


class _Descent(NamedTuple):
    """From a stand-in for a schema down to one of its children."""

    parent: Schema
    keyword: str


class Fitted(NamedTuple):
    tools: list[Any]
    lost: list[str]  # the names of tools that are still shown only in part


class ToolProbe:
    """One template's view of tools. `render` gives a prompt with one function, or "" on failure."""

    def __init__(self, render: Callable[[Schema], str], source: str) -> None:
        self._render = render
        # A template can treat a name specially only if it spells it, or if every dict has it.
        self.words = frozenset((*re.findall(r"[\w$]+", source), *dir(dict)))
        self._effects: dict[bytes, Effect] = {}
        self._fit_spelt = lru_cache(maxsize=2)(self._fit)

    def fit(self, tools: Sequence[Any]) -> Fitted:
        if self._prints_everything:
            return Fitted(list(tools), [])
        return self._fit_spelt(json.dumps(tools, default=str, skipkeys=True))

    def _fit(self, spelt: str) -> Fitted:
        fitter, fitted = _Fitter(self), Fitted([], [])
        for tool in json.loads(spelt):
            match tool:
                case {"function": {"name": str(name)} as function}:
                    function, is_whole = fitter.function(function)
                    fitted.tools.append({**tool, "function": function})
                    fitted.lost.extend([] if is_whole else [name])
                case _:  # The template's arguments may hold tools of any form.
                    fitted.tools.append(tool)
        return fitted

    def effect(self, key: bytes, one: Schema, other: Schema) -> Effect:
        """What the change from `one` function to the `other` does. `key` is their digest."""
        effect = self._effects.get(key)
        if effect is None:
            first = self._render(one)
            effect = Effect.HIDDEN if first == self._render(other) else Effect.SHOWN
            effect = effect if first else Effect.FAILS
            if len(self._effects) >= _KEPT_EFFECTS:
                self._effects.clear()
            self._effects[key] = effect
        return effect

    @cached_property
    def _prints_everything(self) -> bool:
        """Most templates print a tool as JSON, and need no probe for each keyword."""
        odd = {"type": {"odd": "Zq1"}, "description": True, "list": {"items": {"odd": "Zq2"}}}
        parameters = {"properties": odd, "odd": {"odd": "Zq3"}}
        bare = self._render({"name": "probe", "parameters": parameters})
        described = self._render({"name": "probe", "description": "Zq4"})
        return all(f"Zq{number}" in bare + described for number in range(1, 5))


class _Fitter:
    """One request's tools. The result does not depend on what earlier requests have probed."""

    def __init__(self, probe: ToolProbe) -> None:
        self._probe, self._asked, self._work = probe, set[bytes](), 0
        plain = (_function({"type": "object", "properties": x}) for x in ({}, {_NAME: _CHILD}))
        effects = (self._compare(each, each | {"description": "b"}) for each in plain)
        self._has_place = Effect.SHOWN in effects  # for a function's description

    def function(self, given: Schema) -> tuple[Schema, bool]:
        """The function as the template needs it, and whether all of it will be shown."""
        function, rest = dict(given), Schema()
        if isinstance(parameters := given.get("parameters"), dict):
            function["parameters"], rest = self._parameters(parameters)
        # Templates fail on a missing description, or print None.
        function["description"] = _described(given.get("description"), rest)
        return function, self._has_place or not function["description"]

    def _parameters(self, root: Schema) -> tuple[Schema, Schema]:
        context = {"type": "object", "properties": {_NAME: _CHILD}}
        for keyword in DEFINITIONS:
            if keyword in root and self._holds((), context, keyword, {}) is not Effect.SHOWN:
                root = inlined(root)
        fitted, rest = self._schema({"type": "object"} | root, ())
        rest.pop("type", None)  # Arguments are always an object.
        return fitted, rest

    def _schema(self, node: Any, path: tuple[_Descent, ...]) -> tuple[Any, Schema]:
        """The schema to give the template, and what a description further up must say of it."""
        if not isinstance(node, dict):  # true allows any value, and false none.
            if self._effect(path, bool(node), bool(node)) is not Effect.FAILS:
                return node, {}
            node = {} if node else {"not": {}}
        node = self._unwrapped(node, path)
        context = self._least(node, path)
        if context is None:  # The template will say what is wrong.
            return node, {}
        fitted = node | {key: value for key, value in context.items() if key not in node}
        rest = Schema()
        if "type" in node:
            fitted["type"] = context["type"]
            other = {"type": "string" if node["type"] == "boolean" else "boolean"}
            effect = self._effect(path, context, context | other)
            if effect is not Effect.SHOWN or context["type"] != node["type"]:
                rest["type"] = node["type"]
        nested = [key for key in node if len(path) < _DEEPEST and any(children(key, node[key]))]
        shown = [x for x in nested if self._holds(path, context, x, node[x]) is Effect.SHOWN]
        for keyword in nested:
            if keyword not in shown:
                rest[keyword] = node[keyword]
                _blank(fitted, keyword, context)
        context = context | {x: _holding(x, node[x], _NAME, _CHILD) for x in shown}
        for keyword in shown:
            self._fit_children(fitted, rest, (*path, _Descent(context, keyword)))
        self._fit_values(fitted, rest, [x for x in node if x not in nested], context, path)
        if path and rest and self._shows_description(path, context):
            fitted["description"] = _described(fitted.get("description"), rest)
            return fitted, {}
        return fitted, rest

    def _unwrapped(self, node: Schema, path: tuple[_Descent, ...]) -> Schema:
        """pydantic wraps optional fields and references in choices, which few templates read."""
        for keyword in ("anyOf", "oneOf", "allOf"):
            if path and keyword in node and self._holds(path, {}, keyword, []) is not Effect.SHOWN:
                node = unwrapped(node, keyword)
        return node

    def _least(self, node: Schema, path: tuple[_Descent, ...]) -> Schema | None:
        """The schema's type, with as few blanks as the template needs beside it."""
        kind = {"type": node["type"]} if "type" in node else {}
        if len(str(kind)) > _LONGEST_TYPE:  # Every stand-in below it would hold a copy.
            kind = {"type": "any"}
        blanks: list[Schema] = [{}, {"description": ""}, {"description": "", "properties": {}}]
        blanks.append({"description": "", "properties": {}, "required": [], "items": {}})
        blanks.append({"description": "", "type": "any"})
        if node.get("type") == "object" and self._takes_keywords_for_names(path):
            kind["properties"] = {}
        for each in (kind | blank for blank in blanks):
            if self._effect(path, each, each) is not Effect.FAILS:
                return each
        return None

    def _takes_keywords_for_names(self, path: tuple[_Descent, ...]) -> bool:
        """Gemma 4 lists the keywords of an object that has no `properties` as its parameters."""
        contexts: list[Schema] = [{"type": "object"}, {"type": "object", "properties": {}}]
        effects = [self._holds(path, context, "other", {}) for context in contexts]
        return effects == [Effect.SHOWN, Effect.HIDDEN]

    def _fit_children(self, fitted: Schema, rest: Schema, path: tuple[_Descent, ...]) -> None:
        keyword = path[-1].keyword
        value, found, hidden = fitted[keyword], [], []
        for name, child in children(keyword, value):
            shown, more = self._schema(child, path)
            found.append((name and self._shown_name(name, path), shown))
            hidden += [(name, more)] if more else []
        fitted[keyword] = with_children(value, found)
        if hidden:  # The members of a list have no names, so all of them are repeated.
            rest[keyword] = value if isinstance(value, list) else with_children(value, hidden)
        if keyword == "properties" and isinstance(required := fitted.get("required"), list):
            names = {old: new for old, (new, _) in zip(value, found, strict=True)}
            fitted["required"] = [names.get(x, x) if isinstance(x, str) else x for x in required]

    def _shown_name(self, name: str, path: tuple[_Descent, ...]) -> str:
        """Gemma 4 skips a parameter called `type`. The tokenizer drops the mark that hides it."""
        if name not in self._probe.words:
            return name
        parent, keyword = path[-1]
        named, absent = ({**parent, keyword: {_NAME: _CHILD, **x}} for x in ({name: _CHILD}, {}))
        return name if self._effect(path[:-1], named, absent) is Effect.SHOWN else name + MARK

    def _fit_values(
        self,
        fitted: Schema,
        rest: Schema,
        keywords: list[str],
        context: Schema,
        path: tuple[_Descent, ...],
    ) -> None:
        """Keywords that hold no schema. How a default is written depends on those before it."""
        for keyword in sorted(keywords, key=lambda each: each == "default"):
            if keyword == "type":
                continue
            value = fitted[keyword]
            key = keyword if keyword in self._probe.words else "other"
            one, other = ([_NAME], []) if keyword == "required" and value else _stand_ins(value)
            effect = self._effect(path, context | {key: one}, context | {key: other})
            if effect is Effect.FAILS and keyword == "default":  # It may be joined as text.
                fitted[keyword], one = json.dumps(value, ensure_ascii=False), "a"
                effect = self._effect(path, context | {key: one}, context | {key: "b"})
            if effect is Effect.SHOWN:
                context = context | {key: one}
                continue
            _blank(fitted, keyword, context)
            if not _says_nothing(keyword, value):
                rest[keyword] = value

    def _shows_description(self, path: tuple[_Descent, ...], context: Schema) -> bool:
        one, other = (context | {"description": text} for text in "ab")
        return self._effect(path, one, other) is Effect.SHOWN

    def _holds(
        self, path: tuple[_Descent, ...], context: Schema, keyword: str, like: object
    ) -> Effect:
        """Whether anything is shown of the schemas under a keyword."""
        one = _holding(keyword, like, _NAME, _CHILD)
        other = _holding(keyword, like, f"{_NAME}b", _OTHER_CHILD)
        return self._effect(path, context | {keyword: one}, context | {keyword: other})

    def _effect(self, path: tuple[_Descent, ...], one: object, other: object) -> Effect:
        def placed(node: object) -> Schema:
            for parent, keyword in reversed(path):
                node = parent | {keyword: _holding(keyword, parent[keyword], _NAME, node)}
            return _function(node)

        return self._compare(placed(one), placed(other))

    def _compare(self, one: Schema, other: Schema) -> Effect:
        if self._work > _MOST_WORK:
            return Effect.HIDDEN
        spelt = json.dumps([one, other]).encode()
        key = hashlib.sha256(spelt).digest()
        self._work += len(spelt) * (1 if key in self._asked else _RENDERING_COST)
        self._asked.add(key)
        return self._probe.effect(key, one, other)


def _blank(fitted: Schema, keyword: str, context: Schema) -> None:
    """Take a keyword from the template, which may need an empty one in its place."""
    if keyword in context:
        fitted[keyword] = context[keyword]
    else:
        del fitted[keyword]


def _function(parameters: object) -> Schema:
    return {"name": "probe", "description": "a", "parameters": parameters}


def _holding(keyword: str, like: object, name: str, child: object) -> object:
    """A keyword's value with one child, of the same form as `like`."""
    if keyword in BY_NAME:
        return {name: child}
    return [child] if isinstance(like, list) else child


def _stand_ins(value: object) -> tuple[object, object]:
    """Two values of its kind. One that is false stays, since templates often skip those."""
    match value:
        case bool():
            return value, not value
        case int() | float():
            return (1 if value else 0), 2
        case [first, *_]:
            one, other = _stand_ins({} if isinstance(first, list) else first)
            return [one], [other]
        case list():
            return [], ["b"]
        case dict():
            return ({"a": "a"} if value else {}), {"a": "b"}
    return ("a" if value else value), "b"


def _says_nothing(keyword: str, value: object) -> bool:
    if keyword == "description":
        return not value
    return keyword in _LABELS or (keyword in _IMPLIED and value == _IMPLIED[keyword])


def _described(description: object, rest: Schema) -> str:
    """On one line, since gpt-oss reads a description as a `//` comment."""
    text = str(description or "")
    if not rest:
        return text
    return f"{text} JSON Schema: {json.dumps(rest, ensure_ascii=False)}".lstrip()
