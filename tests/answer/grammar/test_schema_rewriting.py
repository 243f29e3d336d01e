"""Schemas as pydantic and zod write them. Answers are judged by the schema before its rewriting."""

import copy
import datetime
import itertools
import json
import re
from contextlib import suppress
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Discriminator, Field, Tag, TypeAdapter, WithJsonSchema

from tests.answer.grammar.walking import allows, matcher_for, walks
from xrun.answer.grammar.schema import check_schema
from xrun.answer.grammar.schema_rewriting import without_lookahead
from xrun.errors import UsageError


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["plain"] = "plain"


class Tabby(BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"
    coat: Literal["striped"] = "striped"


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "puppy"] = "dog"
    friend: "Pet | None" = None


Cats = Annotated[Cat | Tabby, Field(discriminator="coat")]
Pet = Annotated[Cats | Dog, Field(discriminator="kind")]
Dog.model_rebuild()
FlagOrCat = Annotated[
    Annotated[bool, Tag("flag")] | Annotated[Cat, Tag("cat")],
    Discriminator(lambda value: "flag" if isinstance(value, bool) else "cat"),
]


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (Pet, {"kind": "puppy", "friend": {"kind": "cat", "coat": "striped"}}),
        (FlagOrCat, {}),
        (dict[Colour, bool], {"blue": True}),
        (dict[Literal["a"], Colour], {"a": "red"}),
        (dict[UUID, bool], {str(UUID(int=7)): False}),
        (dict[pydantic.constr(min_length=1, max_length=2), bool], {"é\n": True}),
        (set[Colour], ["blue", "red"]),
        (pydantic.conset(Literal[*range(9)], min_length=2), [0, 4, 8]),
        (pydantic.conset(bool | None, max_length=2), [None, False]),
        (pydantic.conset(int, max_length=1), [3]),
        (Path, "a/b"),
        (pydantic.SecretStr, "x"),
        (pydantic.UUID4, str(UUID(int=7, version=4))),
        (pydantic.Base64Bytes, "aGk="),
        (pydantic.IPvAnyAddress, "::1"),
        (Annotated[Fraction, WithJsonSchema({"type": "string", "format": "fraction"})], "-1/3"),
        (pydantic.confloat(gt=-1e30, le=1e300), 2.5),
    ],
    ids=lambda value: "",
)
def test_pydantic_takes_every_answer_to_its_schema(kind, example):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    assert allows(matcher_for(schema), example)
    for text in walks(schema, 12):
        jsonschema.validate(json.loads(text), schema)
        adapter.validate_json(text)
    assert schema == adapter.json_schema()


def record(keys, values=None, **more):
    values = values or {"type": "boolean"}
    return {"type": "object", "propertyNames": keys, "additionalProperties": values, **more}


def pet(kind, **more):
    return {"type": "object", "properties": {"kind": {"const": kind}}, **more}


NEVER = {"not": {}}
SHARED = {
    "type": "object",
    "properties": {
        "a": record({"enum": ["x"]}),
        "b": {"$ref": "#/properties/a/additionalProperties"},
    },
}
OWN_ROOT = {"$id": "urn:own", "$defs": {"k": {"const": "inner"}}, **record({"$ref": "#/$defs/k"})}
RECORDS = [{}, *({key: True} for key in ("a", "b", "ab", "abc", "", "2024-02-29")), {"a": 1}, 3]
LISTS = [list(each) for size in range(4) for each in itertools.product("abz", repeat=size)]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (record({"type": "string"}), RECORDS),
        (record({"type": "string", "enum": ["a", "b"]}, required=["a"]), RECORDS),
        (record({"anyOf": [{"const": "a"}, {"pattern": "c$"}, {"maxLength": 0}]}), RECORDS),
        (record({"type": "string", "minLength": 2.0, "maxLength": 2}), RECORDS),
        (record({"pattern": "^a+$"}, properties={"b": {}, "a": {"type": "integer"}}), RECORDS),
        (record({"format": "date"}), [{"2024-02-29": True}, {"2024-04-31": True}, {"a": True}]),
        (SHARED, [{"a": {"x": True}, "b": True}, {"b": 1}, {"a": {"y": True}}]),
        (
            {"$defs": {"k": {"const": "outer"}}, "type": "array", "items": OWN_ROOT},
            [[{"inner": True}], [{"outer": True}]],
        ),
        ({"anyOf": [{"anyOf": [NEVER, {"type": "boolean"}]}, {"type": "null"}]}, [True, None, 1]),
        ({"type": "object", "properties": {"a": NEVER, "not": {}}}, [{"a": 1}, {"not": {}}, {}]),
        ({"const": {"format": "x", "not": {}}}, [{"format": "x", "not": {}}, {}]),
        ({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}, LISTS),
        ({"type": "array", "items": {"enum": ["a"]}, "uniqueItems": False, "maxItems": 2.0}, LISTS),
        ({"type": "array", "items": {"enum": [*"az"], "pattern": "a"}, "uniqueItems": True}, LISTS),
        ({"type": "string", "format": "starts_with", "pattern": "^A.*"}, ["Ab", "bA"]),
        ({"type": "string", "pattern": r"^(?=.*\d)(?=.*[a-z]).{3}$"}, ["a1.", "abc", "1a", "111"]),
        ({"format": "time", "pattern": r"^(?:[01]\d|2[0-3]):[0-5]\d$"}, ["23:59", "24:00"]),
        ({"oneOf": [pet(1, required=["kind"]), pet(2)]}, [{}, {"kind": 1}, {"kind": 3}]),
        ({"$schema": "https://json-schema.org/draft/2020-12/schema"}, [None, [1]]),
    ],
    ids=lambda value: "",
)
def test_the_grammar_allows_what_the_schema_does(schema, values):
    judge = jsonschema.Draft202012Validator(
        schema, format_checker=jsonschema.FormatChecker(["date"])
    )
    start = matcher_for(schema)
    assert [allows(start, value) for value in values] == list(map(judge.is_valid, values))
    for text in walks(schema, 6):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("pattern", "alphabet", "length"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-.01x", 5),
        (r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,1}|(?=[\d.]{1,3}0*$)\d{0,1}\.\d{0,1}0*$)", "-.01x", 5),
        (r"^(?!\.)(?!.*\.\.)[a.\n]*@a$", ".a@\n", 6),
        (r"^(?=.{1,3}$)(?=a|[)(]b)[ab(]+", "ab(", 5),
        (
            (
                r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
                r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
            ),
            ["P", "T", "1W", "1Y", "1M", "1D", "1H", "1.5S"],
            5,
        ),
    ],
    ids=["decimal", "digits", "address", "positive", "duration"],
)
def test_look_ahead_becomes_patterns_that_match_the_same(pattern, alphabet, length):
    check_schema({"type": "string", "pattern": pattern})
    parts = [re.compile(part) for part in without_lookahead(pattern)]
    for size in range(length + 1):
        for text in map("".join, itertools.product(alphabet, repeat=size)):
            assert all(part.search(text) for part in parts) == bool(re.search(pattern, text)), text


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (TypeAdapter(set[datetime.date]).json_schema(), "uniqueItems needs"),
        (TypeAdapter(set[Literal[*range(11)]]).json_schema(), "uniqueItems needs"),
        (record({"enum": [1, 2]}), "propertyNames can only"),
        (record({"pattern": "a", "maxLength": 3}), "propertyNames can only"),
        (record({"pattern": "^a+$"}, minProperties=2), "a key could repeat"),
        ({"oneOf": [pet("cat"), pet("cat", title="Tabby")]}, "two branches"),
        ({"oneOf": [pet(1), pet(1.0)]}, "two branches"),
        (  # Requiring the tag for the first union would hide that {} fits the second twice.
            {
                "$defs": {"cat": pet("cat")},
                "anyOf": [{"oneOf": [{"$ref": "#/$defs/cat"}, other]} for other in (pet(1), {})],
            },
            "two branches",
        ),
        ({"type": "string", "pattern": "^(?=a)a|b"}, "look-around"),
        ({"type": "string", "maxLength": 4.5}, "maxLength"),
        (NEVER, "Unsatisfiable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rest_is_refused_with_the_cause(schema, cause):
    with pytest.raises(UsageError, match=cause):
        check_schema(schema)


KEYS = st.sampled_from(
    [
        "type",
        "enum",
        "const",
        "format",
        "pattern",
        "not",
        "oneOf",
        "anyOf",
        "allOf",
        "items",
        "uniqueItems",
        "maxItems",
        "properties",
        "required",
        "propertyNames",
        "additionalProperties",
        "maximum",
        "$ref",
        "$defs",
        "$id",
    ]
)
ATOMS = st.sampled_from([True, None, 2.0, "array", "object", "#", "#/oneOf/0", "^(?=", [], {}])
JUNK = st.recursive(ATOMS, lambda x: st.lists(x, max_size=2) | st.dictionaries(KEYS, x, max_size=4))


@settings(max_examples=60)
@given(st.dictionaries(KEYS, JUNK, max_size=5))
def test_a_malformed_schema_is_only_ever_refused(schema):
    before = copy.deepcopy(schema)
    with suppress(UsageError):
        check_schema(schema)
    assert schema == before
