"""Required calls, strict tools and the thinking budget, on the masks. jsonschema is the judge."""

import json
import random
from functools import lru_cache

import jsonschema
import numpy as np
import pytest
import tokenizers

from tests.answer.conftest import write_sentencepiece
from tests.answer.parsing import answer_for
from xrun.answer.calls import CallableTools
from xrun.answer.grammar.call_grammar import call_grammar
from xrun.answer.grammar.constraint import AnswerConstraint
from xrun.answer.reasoning import find_tags
from xrun.answer.tool_parsers import TOOL_PARSERS, write_calls
from xrun.answer.vocabulary import Vocabulary
from xrun.engine.request import Update
from xrun.errors import UsageError
from xrun.prompt.tokenizer import Tokenizer

SIZE = 577
# Harmony's calls are messages of their own, which test_channels.py covers.
TEXT_FORMATS = [each for each in TOOL_PARSERS if each != "harmony"]
PROPERTIES = {
    "text": {"type": "string", "minLength": 1, "maxLength": 5},
    "line": {"type": "integer", "minimum": 3, "maximum": 40},
    "note": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
    "codes": {"type": "array", "items": {"$ref": "#/properties/code"}, "maxItems": 2},
    "key": {"type": "string", "pattern": "^[a-c]{2}$"},
    "either": {"enum": ["7", 8, "é"]},
}
SCHEMAS = {
    "write": {
        "type": "object",
        "properties": PROPERTIES,
        "required": ["text", "code", "key", "either"],
        "$defs": {"code": {"enum": ["1", "true"]}},
    },
    "writes": {"type": "object", "properties": {"line": {"type": "boolean"}}, "required": ["line"]},
    "now": {"type": "object", "properties": {}},
}


def each_format(*quick):
    """Each format with each kind of tokenizer. `make test` runs `quick` formats, with one kind."""
    cases = []
    for turn, kind in enumerate(("special", "spelt", "added")):
        for number, call_format in enumerate(TEXT_FORMATS):
            is_quick = call_format in quick and number % 3 == turn
            marks = () if is_quick else pytest.mark.full
            cases.append(pytest.param(kind, call_format, marks=marks))
    return pytest.mark.parametrize(("tagged", "call_format"), cases, indirect=["tagged"])


def tools_of(schemas, **more):
    return [{"function": {"name": k, "parameters": v, **more}} for k, v in schemas.items()]


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, SIZE, tokenizer.stop_ids({}, {}))


class Model:
    """Follows the masks, and reads what it has said."""

    def __init__(
        self, tokenizer, call_format=None, tools=(), budget=None, required=True, parallel=True
    ):
        self.tokenizer, self.tokens = tokenizer, []
        self.vocabulary = vocabulary_of(tokenizer)
        (self.stop,) = self.vocabulary.stop_ids
        self.tags, grammar, self.tools = find_tags(tokenizer, [], 0), None, None
        if call_format:
            how = {"required": required, "parallel": parallel}
            grammar = call_grammar(self.vocabulary.controls, call_format, tools, **how)
            self.tools = CallableTools(call_format, tools, grammar.enforced)
        self.constraint = AnswerConstraint(self.vocabulary, self.tags, budget, calls=grammar)

    def allowed(self, drafts=()):
        return [
            list(range(SIZE))
            if mask is None
            else np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
            for mask in self.constraint.masks(drafts)
        ]

    def take(self, token):
        self.tokens.append(token)
        self.constraint.advance([token])

    def says(self, text):
        """Whether it may."""
        for token in self.tokenizer.encode(text):
            if token not in self.allowed()[0]:
                return False
            self.take(token)
        return True

    def wander(self, seed):
        chance = random.Random(seed)
        while self.stop not in (allowed := self.allowed()[0]) or chance.random() < 0.3:
            assert len(self.tokens) < 2000
            self.take(chance.choice([x for x in allowed if x != self.tags.opening]))
            if self.tokens[-1] == self.stop:
                return
        self.take(self.stop)

    def completion(self):
        how = {"tags": self.tags, "calls": self.tools, "constraint": self.constraint}
        answer = answer_for(self.tokenizer, **how)
        answer.take(Update(request_id=0, tokens=tuple(self.tokens), finish="stop"))
        return answer.completion


def call(call_format, name, **arguments):
    return write_calls(call_format, [{"name": name, "arguments": arguments}])


@each_format("qwen3_coder", "gemma4")
def test_any_path_of_a_required_call_validates(tagged, call_format):
    names = set()
    for seed in range(20):
        parallel = seed % 3 > 0
        model = Model(tagged, call_format, tools_of(SCHEMAS), parallel=parallel)
        assert model.says("<think>Which?</think>" * (seed % 2))
        model.wander(seed)
        done = model.completion()
        assert (done.finish_reason, done.text) == ("tool_calls", "")
        assert parallel or len(done.tool_calls) == 1
        for function in (each["function"] for each in done.tool_calls):
            jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])
            names.add(function["name"])
    assert names == set(SCHEMAS)


@pytest.mark.parametrize("required", [True, False])
@each_format(*TEXT_FORMATS)
def test_a_model_may_write_its_own_format_but_no_wrong_call(tagged, call_format, required):
    def may_say(text):
        model = Model(tagged, call_format, tools_of(SCHEMAS, strict=True), required=required)
        return model.says(f"{text}<|im_end|>")

    calls = [{"name": "writes", "arguments": {"line": True}}, {"name": "now", "arguments": {}}]
    assert may_say(write_calls(call_format, calls))
    assert may_say(f"<think>Hm</think>\n\n{write_calls(call_format, calls)}")
    assert not may_say(call(call_format, "writes", line=3))
    assert not may_say(call(call_format, "writes"))
    assert not may_say(call(call_format, "erase"))
    assert not may_say(f"<think>{call(call_format, 'writes')}</think>\n")
    for text in ("It is <b>late</b>, [so] {no}.", '{"a": 1}', "A <|im_start|> or </think>", ""):
        assert may_say(text) != required


@each_format("hermes", "llama3_json")
def test_beside_a_strict_tool_the_others_and_the_text_are_free(tagged, call_format):
    tools = [*tools_of({"writes": SCHEMAS["writes"]}, strict=True), *tools_of({"now": {}})]
    lead = "So <" + "<|python_tag|>" * (call_format == "llama3_json")
    model = Model(tagged, call_format, tools, required=False)
    assert model.says(f"{lead}{call(call_format, 'now', zone='UTC')}<|im_end|>")
    done = model.completion()
    assert (done.text, done.tool_calls[0]["function"]["arguments"]) == ("So <", '{"zone": "UTC"}')
    assert not Model(tagged, call_format, tools, required=False).says(
        lead + call(call_format, "writes", line=3)
    )


def test_a_strict_call_without_its_opening_is_held_too(tagged):
    for value, fits in (("true", True), ("3", False)):
        model = Model(tagged, "qwen3_coder", tools_of(SCHEMAS, strict=True), required=False)
        text = f"So.\n<function=writes>\n<parameter=line>\n{value}\n</parameter>\n</function>"
        assert model.says(f"{text}\n</tool_call><|im_end|>") == fits


@pytest.mark.parametrize(
    ("call_format", "schema", "cause"),
    [
        ("hermes", {"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ("qwen3_coder", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool(
    byte_level, call_format, schema, cause
):
    for required in (True, False):
        with pytest.raises(UsageError, match=f"'f' is strict.*{cause}") as refusal:
            Model(byte_level, call_format, tools_of({"f": schema}, strict=True), required=required)
        assert refusal.value.param == "tools"
        assert str(refusal.value).splitlines()[1].endswith('drop "strict" from the tool.')
    assert Model(byte_level, call_format, tools_of({"f": schema})).says(
        call(call_format, "f", c="d")
    )


@pytest.mark.parametrize(
    ("budget", "thought", "closing"),
    [(0, "", "\n</think>"), (3, "xyz", "\n</think>"), (3, "xy\n", "</think>")],
)
def test_a_spent_budget_closes_the_reasoning_and_an_answer_follows(
    byte_level, budget, thought, closing
):
    model = Model(byte_level, budget=budget)
    assert model.says(f"\n<think>{thought}")
    for token in byte_level.encode(closing):
        assert model.allowed() == [[token]]
        model.take(token)
    assert not model.says("\n\n<|im_end|>")
    assert model.says("Blue.<|im_end|>")
    assert (model.completion().reasoning, model.completion().text) == (thought.strip(), "Blue.")


@pytest.mark.parametrize("text", ["<think>xy</think>", "Use <think> for long thoughts."])
def test_a_budget_that_is_not_spent_limits_nothing(byte_level, text):
    masks = Model(byte_level, budget=3).constraint.masks(byte_level.encode(text))
    assert masks == [None] * (len(byte_level.encode(text)) + 1)


@pytest.mark.parametrize("required", [True, pytest.param(False, marks=pytest.mark.full)])
@each_format("hermes")
def test_drafts_get_the_masks_of_plain_decoding(tagged, call_format, required):
    tools = tools_of(SCHEMAS, strict=True)
    plain, drafting = (Model(tagged, call_format, tools, 2, required) for _ in range(2))
    text = (
        "\n" * (not required) + f"<think>xy\n</think>\n\n{call(call_format, 'writes', line=True)}"
    )
    tokens, expected = tagged.encode(text), []
    for token in tokens:
        expected += plain.allowed()
        assert token in expected[-1]
        plain.take(token)
    expected += plain.allowed()
    for at, token in enumerate(tokens):
        assert drafting.allowed(tokens[at : at + 8]) == expected[at : at + 9]
        drafting.take(token)


def with_mistrals_tags(tmp_path, budget):
    write_sentencepiece(tmp_path)
    backend = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend.add_special_tokens(["[THINK]", "[/THINK]"])
    backend.save(str(tmp_path / "tokenizer.json"))
    model = Model(Tokenizer(tmp_path, "tiny"), budget=budget)
    return model, *map(backend.token_to_id, ("[THINK]", "ky", "[/THINK]", "a"))


def test_all_thoughts_share_the_budget(tmp_path):
    model, opening, thought, closing, answer = with_mistrals_tags(tmp_path, 2)
    for token in (opening, thought, closing, answer, opening, thought):
        assert token in model.allowed()[0]
        model.take(token)
    forced, owing, answering = model.allowed([closing, answer])
    assert forced == [closing]
    assert opening not in owing + answering
    assert model.stop in answering


def test_mistrals_special_tags_of_reasoning_are_read_and_closed(tmp_path):
    model, opening, thought, closing, answer = with_mistrals_tags(tmp_path, 1)
    assert model.allowed([opening, thought])[-1] == [closing]
    for token in (opening, thought, closing, answer, model.stop):
        model.take(token)
    assert (model.completion().reasoning, model.completion().text) == ("ky", "a")
