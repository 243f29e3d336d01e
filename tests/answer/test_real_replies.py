"""Calls, budgets and schemas on models that were taught to think and to call."""

import json
from datetime import datetime
from types import SimpleNamespace

import pytest

import xrun

pytestmark = pytest.mark.full

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"


def object_of(**types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


def tool(name, **types):
    return {"type": "function", "function": {"name": name, "parameters": object_of(**types)}}


ADD, WEATHER = tool("add", a="integer", b="integer"), tool("weather", city="string")
STRICT = {**WEATHER, "function": {**WEATHER["function"], "strict": True}}
OSLO = ("weather", {"city": "Oslo"})


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    """Both templates put today's date in the prompt, and that can change a greedy answer."""
    clock = SimpleNamespace(now=lambda: datetime(2027, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


@pytest.fixture(scope="module")
def llm(request):
    return xrun.load(request.param, quantization="int8", max_model_len=4096, max_num_seqs=2)


def ask(llm, prompt, **chosen):
    return llm.generate(prompt, temperature=0, max_tokens=120, **chosen)


def calls_of(answer):
    assert (answer.text, answer.finish_reason) == ("", "tool_calls")
    functions = [call["function"] for call in answer.tool_calls]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]


@pytest.mark.parametrize("llm", [SMOLLM3], indirect=True)
class TestSmolLM3:
    def test_a_required_call_after_thinking(self, llm):
        chosen = {"tools": [ADD, WEATHER], "tool_choice": "required", "thinking_budget": 12}
        answer = ask(llm, "What is 1234 + 4321?", **chosen)
        assert answer.reasoning
        assert calls_of(answer) == [("add", {"a": 1234, "b": 4321})]

    def test_a_named_call(self, llm):
        chosen = {"tools": [ADD, WEATHER], "tool_choice": "weather", "think": False}
        assert calls_of(ask(llm, "I am in Oslo. What is 2 + 2?", **chosen)) == [OSLO]

    def test_a_strict_call(self, llm):
        answer = ask(llm, "What is the weather in Oslo?", tools=[ADD, STRICT], think=False)
        assert calls_of(answer) == [OSLO]

    def test_a_budget_ends_in_an_answer(self, llm):
        answer = ask(llm, "Name the capital of Norway in one word.", thinking_budget=12)
        assert answer.token_ids.index(llm.tokenizer.token_id("</think>")) == 1 + 12 + 1
        assert "Oslo" in answer.text

    def test_a_schema_after_thinking(self, llm):
        schema = object_of(city="string") | {"additionalProperties": False}
        prompt = "What is the capital of Norway? Give JSON with city."
        answer = ask(llm, prompt, schema=schema, thinking_budget=16)
        assert "Norway" in answer.reasoning
        assert json.loads(answer.text) == {"city": "Oslo"}


@pytest.mark.parametrize("llm", [GRANITE], indirect=True)
@pytest.mark.parametrize(
    "chosen",
    [
        {"tools": [WEATHER]},
        {"tools": [ADD, STRICT]},
        {"tools": [ADD, WEATHER], "tool_choice": "required"},
    ],
    ids=["auto", "strict", "required"],
)
def test_granite_makes_two_calls(llm, chosen):
    answer = ask(llm, "What is the weather in Oslo? Also, what is the weather in Rome?", **chosen)
    assert calls_of(answer) == [OSLO, ("weather", {"city": "Rome"})]
