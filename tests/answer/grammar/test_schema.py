"""Whatever the masks let through validates. jsonschema is the judge."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.answer.parsing import answer_for
from xrun.answer.grammar.constraint import AnswerConstraint
from xrun.answer.logprobs import LogprobTable
from xrun.answer.reasoning import Tags
from xrun.answer.vocabulary import Vocabulary
from xrun.engine.request import Logprobs, Update
from xrun.errors import UsageError
from xrun.io.sandbox import Sandbox
from xrun.settings import Settings

SIZE = 577  # Padded beyond both tokenizers, and no multiple of 32.
FAULT = {
    "type": "object",
    "properties": {
        "where": {"type": "string", "maxLength": 6},
        "level": {"enum": ["low", "高い", None]},
        "line": {"type": "integer", "minimum": -3, "maximum": 120},
    },
    "required": ["where", "level"],
    "additionalProperties": False,
}
SCHEMAS = [
    FAULT,
    {"$defs": {"f": FAULT}, "type": "array", "items": {"$ref": "#/$defs/f"}, "maxItems": 2},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]},
    {"type": "integer", "minimum": 1, "maximum": 5000, "multipleOf": 7},
    {"const": {"a b": ["é\n", 1.5]}, "x-guidance": {"whitespace_pattern": "x*"}},
    {"enum": ["<|im_end|>", "a <|im_start|> b"]},
    {"type": "string", "pattern": r"^<\|im_end\|>$"},
    {"type": "integer", "minimum": 1234567890123456789, "maximum": 1234567890123457300},
    {"type": "integer", "exclusiveMinimum": 2**53, "exclusiveMaximum": 2**53 + 10},
]


def vocabulary_of(tokenizer, *more_stops):
    return Vocabulary(tokenizer, SIZE, tokenizer.stop_ids({}, {}) | set(more_stops))


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return vocabulary_of(tokenizer)


@pytest.fixture(scope="module")
def thinker(byte_level):
    return vocabulary_of(byte_level)


def tags_of(tokenizer, opened):
    return Tags(tokenizer.token_id("<think>"), tokenizer.token_id("</think>"), opened)


def allowed(mask):
    assert (mask.dtype, mask.shape) == (np.int32, (19,))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def plain(tokenizer, text):
    return tokenizer.transformers.encode(text, add_special_tokens=False)


def wander(constraint, vocabulary, choose):
    tokens = []
    while not (tokens and tokens[-1] in vocabulary.stop_ids):
        assert len(tokens) < 400
        tokens.append(choose(allowed(constraint.masks([])[0])))
        constraint.advance(tokens[-1:])
    return tokens


def completion_of(tokenizer, tokens, finish, constraint, tags=None):
    answer = answer_for(tokenizer, tags=tags, constraint=constraint)
    answer.take(Update(request_id=0, tokens=tuple(tokens), finish=finish))
    return answer.completion


@pytest.mark.parametrize("schema", SCHEMAS)
@settings(max_examples=8)
@given(seed=st.integers())
def test_any_path_through_the_masks_validates(tokenizer, vocabulary, schema, seed):
    constraint = AnswerConstraint(vocabulary, None, schema=schema)
    tokens = wander(constraint, vocabulary, random.Random(seed).choice)
    completion = completion_of(tokenizer, tokens, "stop", constraint)
    jsonschema.validate(json.loads(completion.text), schema)
    assert (completion.finish_reason, completion.schema_incomplete) == ("stop", False)


@pytest.mark.parametrize("schema", [{"enum": [1, 2**53 + 1]}, {"const": {"id": [-(2**60) - 1]}}])
def test_an_integer_that_would_be_rounded_is_refused(vocabulary, schema):
    with pytest.raises(UsageError, match="beyond ±2\\^53"):
        AnswerConstraint(vocabulary, None, schema=schema)


def test_a_model_that_loves_white_space_still_ends(byte_level, thinker):
    tags, schema = tags_of(byte_level, True), {"type": "array", "items": FAULT, "maxItems": 1}
    constraint = AnswerConstraint(thinker, tags, schema=schema)
    constraint.advance([tags.closing])
    tokens = wander(
        constraint, thinker, lambda ids: min(ids, key=lambda t: len(byte_level.decode([t]).strip()))
    )
    text = byte_level.decode(tokens)
    assert text == "\n\n" + json.dumps(json.loads(text), ensure_ascii=False)


def test_reasoning_is_free_but_cannot_end_the_answer(byte_level, thinker):
    tags = tags_of(byte_level, False)
    constraint = AnswerConstraint(thinker, tags, schema=FAULT)
    first = {byte_level.decode([token]) for token in allowed(constraint.masks([])[0])}
    assert first == {"{", "<think>"}
    constraint.advance([tags.opening, *plain(byte_level, "Hm {")])
    assert allowed(constraint.masks([])[0]) == sorted(set(range(SIZE)) - thinker.stop_ids)
    assert not constraint.is_complete()


@settings(max_examples=25)
@given(st.booleans(), st.booleans(), st.integers())
def test_drafts_get_the_masks_of_plain_decoding(byte_level, thinker, opened, thinks, seed):
    tags, chance = tags_of(byte_level, opened), random.Random(seed)
    source, drafting = (AnswerConstraint(thinker, tags, schema=FAULT) for _ in range(2))
    script = [tags.opening] * (not opened) + [*plain(byte_level, "sky"), tags.closing]
    script = script if opened or thinks else []
    tokens, expected = [], []
    while not (tokens and tokens[-1] in thinker.stop_ids):
        expected.append(allowed(source.masks([])[0]))
        choices = script[len(tokens) :][:1] or set(expected[-1]) - {tags.opening}
        tokens.append(chance.choice(sorted(choices)))
        source.advance(tokens[-1:])
    at = 0
    while at < len(tokens):
        right = tokens[at:-1][: chance.randrange(5)]
        wrong = chance.randrange(SIZE)
        masks = [allowed(mask) for mask in drafting.masks([*right, wrong])]
        end = at + len(right) + 1
        assert masks[: len(right) + 1] == expected[at:end]
        goes_on = wrong in expected[end - 1] and wrong not in thinker.stop_ids
        assert len(masks) == len(right) + 1 + goes_on
        drafting.advance(tokens[at:end])
        at = end
    completion = completion_of(byte_level, tokens, "stop", drafting, tags)
    jsonschema.validate(json.loads(completion.text), FAULT)
    assert (completion.reasoning, completion.schema_incomplete) == (
        "sky" if script else None,
        False,
    )


@pytest.mark.parametrize(
    ("schema", "text", "incomplete"),
    [({"type": "array"}, "[1", True), ({"type": "array"}, "[1]", False), ({}, "12", True)],
)
def test_an_answer_cut_short_says_so(byte_level, thinker, schema, text, incomplete):
    constraint, tokens = AnswerConstraint(thinker, None, schema=schema), plain(byte_level, text)
    constraint.advance(tokens)
    completion = completion_of(byte_level, tokens, "length", constraint)
    assert (completion.text, completion.schema_incomplete) == (text, incomplete)


def test_a_stop_token_that_is_also_text_cannot_end_a_string(byte_level):
    (bang,) = plain(byte_level, "!")
    constraint = AnswerConstraint(vocabulary_of(byte_level, bang), None, schema={"type": "string"})
    constraint.advance(plain(byte_level, '"a'))
    assert bang not in allowed(constraint.masks([])[0])


def test_a_dead_end_is_an_error_and_no_answer(byte_level):
    vocabulary = vocabulary_of(byte_level, *plain(byte_level, "!"))
    constraint = AnswerConstraint(vocabulary, None, schema={"const": "a!"})
    completion = completion_of(byte_level, wander(constraint, vocabulary, min), "stop", constraint)
    assert (completion.finish_reason, completion.schema_incomplete) == ("error", True)
    assert "could not be followed" in completion.error


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"schema": []}, "JSON object"),
        ({"schema": {"type": "text"}}, "text"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"type": "string", "pattern": "(?=a)b"}}, "look-around"),
        ({"schema": {"const": float("nan")}}, "not plain JSON"),
        ({"schema": {"name": "fault", "schema": FAULT}}, "wrapper"),
        ({"schema": {}, "stop": "}"}, "stop '}'"),
        ({"schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"logprobs": 21}, "0 up to 20"),
    ],
)
def test_what_could_break_validity_is_refused(chosen, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        Settings(**chosen)
    assert len(str(refusal.value).splitlines()) <= 2


def test_the_bytes_of_logprobs_add_up_to_the_text(byte_level, thinker):
    text = "<think>the ☃ sky<|im_end|>"
    logprobs = Logprobs(-1.0, ((SIZE - 1, float("-inf")),))
    entries = LogprobTable(thinker.token_bytes)
    for token in plain(byte_level, text):
        entries.add(token, logprobs)
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == text.encode()
    assert entries[0]["top_logprobs"] == [{"token": "", "logprob": -9999.0, "bytes": []}]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"faults": ["string"]}, "probably an example"),
        ({"name": "f", "parameters": {"type": "object"}}, "probably an example"),
        ({"type": "array", "items": {"type": "object", "minProperties": 2}}, "minProperties"),
    ],
)
def test_schemas_that_would_let_anything_or_repeats_through(schema, message):
    with pytest.raises(UsageError, match=message):
        Settings(schema=schema)


def with_properties(count):
    return {"type": "object", "properties": {f"p{at}": {"type": "null"} for at in range(count)}}


def test_a_schema_is_compiled_once_and_each_answer_has_its_own_place_in_it(byte_level):
    vocabulary, schema = vocabulary_of(byte_level), with_properties(700)

    def prepare(_):
        return AnswerConstraint(vocabulary, None, schema=Settings(schema=dict(schema)).schema)

    with (
        patch.object(Sandbox, "call", autospec=True, side_effect=Sandbox.call) as call,
        ThreadPoolExecutor(3) as pool,
    ):
        constraints = list(pool.map(prepare, range(3)))
    work = [(each.args[1], each.args[2].__name__) for each in call.call_args_list]
    work = [(quota, name) for quota, name in work if name != "address_space"]  # It only measures.
    assert {name for _, name in work} == {"check_enforceable", "load_tokenizer", "compile_grammar"}
    assert len(work) == len(set(work))
    for constraint, key in zip(constraints, ("p0", "p350", "p699"), strict=True):
        assert not constraint.is_complete()
        for token in plain(byte_level, json.dumps({key: None})):
            assert token in allowed(constraint.masks([])[0])
            constraint.advance([token])
        assert constraint.is_complete()


def test_too_many_properties_are_refused():
    schema = {"allOf": [with_properties(2500), with_properties(2501)]}
    with pytest.raises(UsageError, match="5,001"):
        Settings(schema=schema)
