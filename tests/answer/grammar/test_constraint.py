"""A schema beside tools allows a call or the schema's JSON, and nothing else."""

import json

import jsonschema
import pytest

from tests.answer.grammar.test_call_grammar import SCHEMAS, Model, call, each_format, tools_of
from tests.answer.test_channels import CALL, FINAL, OSLO, STRICT, THOUGHT, parts, read
from xrun.answer.calls import CallableTools
from xrun.answer.grammar.call_grammar import call_grammar
from xrun.answer.grammar.constraint import AnswerConstraint

TOOLS = [*tools_of({"writes": SCHEMAS["writes"]}, strict=True), *tools_of({"now": {}})]
# It begins as Llama's calls do, and as Mistral's tag.
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
ANSWER = {"anyOf": [PERSON | {"additionalProperties": False}, {"const": [1]}, {"const": {"a": 1}}]}


def model_for(tokenizer, call_format):
    model = Model(tokenizer)
    how = {"required": False, "parallel": True, "text": False}
    calls = call_grammar(model.vocabulary.controls, call_format, TOOLS, **how)
    model.tools = CallableTools(call_format, TOOLS, calls.enforced, or_json=True)
    model.constraint = AnswerConstraint(model.vocabulary, model.tags, None, ANSWER, calls)
    return model


@pytest.mark.parametrize(
    "thought", [pytest.param("", marks=pytest.mark.full), "<think>Hm</think>\n\n"]
)
@each_format("llama3_json", "mistral")
def test_the_answer_is_a_call_or_the_json(tagged, call_format, thought):
    def outcome(text):
        model = model_for(tagged, call_format)
        if not model.says(f"{thought}{text}<|im_end|>"):
            return None
        done = model.completion()
        assert not done.schema_incomplete
        return parts(done)[1:]

    assert outcome(call(call_format, "writes", line=True)) == ("", [("writes", {"line": True})])
    assert outcome(call(call_format, "now", zone="UTC")) == ("", [("now", {"zone": "UTC"})])
    for value in ({"name": "now"}, [1], {"a": 1}, {"name": "<function=now></function>"}):
        assert outcome(json.dumps(value)) == (json.dumps(value), [])
    for wrong in (
        call(call_format, "writes", line=3),
        "Now.",
        '{"a": 2}',
        f"[1]{call(call_format, 'now')}",
        "",
    ):
        assert outcome(wrong) is None


@each_format("llama3_json")
def test_drafts_get_the_masks_of_plain_decoding(tagged, call_format):
    for text in (call(call_format, "now"), '{"name": "now"}'):
        plain, drafting = model_for(tagged, call_format), model_for(tagged, call_format)
        tokens, expected = tagged.encode(f"<think>x</think>\n{text}"), []
        for token in tokens:
            expected += plain.allowed()
            plain.take(token)
        expected += plain.allowed()
        for at in range(0, len(tokens), 3):
            assert drafting.allowed(tokens[at : at + 5]) == expected[at : at + 6]
            drafting.constraint.advance(tokens[at : at + 3])
        assert drafting.constraint.is_complete()


def test_a_call_that_is_cut_is_incomplete(byte_level):
    model = model_for(byte_level, "hermes")
    assert model.says(call("hermes", "now")[:20])
    assert not model.constraint.is_complete()


def test_harmony_chooses_by_its_channel(llms):
    def reply(text, **more):
        return parts(read(llms["harmony"], THOUGHT + text, tools=STRICT, schema=ANSWER, **more))

    weather = f"<|channel|>commentary to=functions.weather <|constrain|>json{CALL}"
    assert reply(f"{FINAL}[1]<|return|>") == ("Hm é", "[1]", [])
    for choice in ("auto", "required", "weather"):
        assert reply(weather, tool_choice=choice) == ("Hm é", "", OSLO)
    for text, choice in [
        (f"{FINAL}Yes.<|return|>", "auto"),
        (weather.replace("Oslo", "Trondheim"), "auto"),
        (f"{FINAL}[1]<|return|>", "required"),
        (f"{FINAL}[1]<|return|>", "weather"),
        (weather, "none"),
    ]:
        with pytest.raises(AssertionError, match="forbidden"):
            reply(text, tool_choice=choice)


@pytest.mark.parametrize("bias", [-100, 100])
@pytest.mark.parametrize(("kind", "way_to_json"), [("harmony", "final"), ("gemma4", "[1]")])
def test_a_model_that_knows_nothing_gives_one_or_the_other(llms, kind, way_to_json, bias):
    biases = dict.fromkeys(llms[kind].tokenizer.encode(way_to_json, framed=False), bias)
    chosen = {"seed": 1, "thinking_budget": 1, "think": False, "parallel_tool_calls": False}
    done = llms[kind].generate(
        "Hi", tools=STRICT, schema={"const": [1]}, logit_bias=biases, **chosen
    )
    _, text, calls = parts(done)
    assert (text, len(calls)) == (("[1]", 0) if bias > 0 else ("", 1))
    assert not done.schema_incomplete
    for _, arguments in calls:
        jsonschema.validate(arguments, STRICT[0]["function"]["parameters"])
