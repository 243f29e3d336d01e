"""/v1/responses, through OpenAI's own package and as Codex uses it."""

import json

import openai
import pydantic
import pytest

from tests.release.scripted import ANSWER, REASONING
from tests.serve.protocols import FUNCTION, RESPONSES, calling, events, prompts, responses, turns
from tests.serve.served import user

CALLS = calling("weather", city="Oslo") + calling("weather", city="Rome")
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "Begin"'},
}
CODEX_TOOLS = [
    {"type": "web_search"},
    PATCH,
    {"type": "namespace", "name": "mcp__sky__", "description": "Sky", "tools": [FUNCTION]},
]


def test_the_text_is_that_of_the_command_and_of_transformers(llama, xrun, expect):
    _, out, _ = xrun("chat", "--no-stdin", "--json", "--max-tokens", 8, "--system", "Be", "Hi")
    expected = expect("Hi", system="Be")
    for found in responses(llama, instructions="Be", max_output_tokens=8):
        assert found.output_text == json.loads(out)["text"] == expected.text
        assert (found.status, found.output[0].status) == ("incomplete", "incomplete")
        assert found.incomplete_details.reason == "max_output_tokens"
        usage, read = found.usage, len(expected.prompt)
        assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (read, 8, read + 8)
        assert usage.output_tokens_details.reasoning_tokens == 0


def test_reasoning_is_an_item_of_its_own_and_has_an_effort(agent):
    for found in responses(agent, reasoning={"effort": "high", "summary": "auto"}):
        assert [(x.type, x.content[0].text) for x in found.output] == [
            ("reasoning", REASONING),
            ("message", ANSWER),
        ]
        # Two letters and two tags.
        assert (found.status, found.usage.output_tokens_details.reasoning_tokens) == (
            "completed",
            4,
        )
    for found in responses(agent, reasoning={"effort": "none"}):
        assert ([x.type for x in found.output], found.output_text) == (["message"], ANSWER)


@pytest.mark.full
def test_calls_are_items_and_parallel_ones_can_be_turned_off(agent):
    with agent.saying(f"One moment.{CALLS}"):
        for found in responses(agent, tools=[FUNCTION]):
            _, *calls = found.output
            assert (found.status, found.output_text) == ("completed", "One moment.")
            assert [json.loads(x.arguments)["city"] for x in calls] == ["Oslo", "Rome"]
            assert len({x.call_id for x in calls} | {x.id for x in found.output}) == 5
        for found in responses(agent, tools=[FUNCTION], parallel_tool_calls=False):
            assert [x.type for x in found.output] == ["message", "function_call"]


@pytest.mark.full
def test_a_choice_of_tool_is_kept(agent):
    empty = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [FUNCTION, {"type": "function", "name": "clock", "parameters": empty, "strict": True}]
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        body = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
        for found in responses(agent, **body):
            assert (found.output[-1].name, found.output[-1].arguments) == ("clock", "{}")
    for found in responses(agent, tools=tools, tool_choice="none"):
        assert found.output_text == ANSWER


@pytest.mark.full
def test_what_the_limit_cuts_is_neither_a_call_nor_content(agent):
    with agent.saying(CALLS.replace("Oslo", "Bergen")):
        for found in responses(agent, tools=[FUNCTION], max_output_tokens=36):
            assert (found.status, [x.type for x in found.output]) == ("incomplete", ["message"])
    for found in responses(agent, max_output_tokens=2):
        (item,) = found.output
        assert (item.type, item.status, item.content[0].text) == ("reasoning", "incomplete", "H")
        assert found.usage.output_tokens_details.reasoning_tokens == 2


def test_codexs_tools_are_translated_there_and_back(agent):
    said = calling("patch", input='a\n"b"') + calling("mcp__sky__weather", city="Oslo")
    with agent.saying(f"<think>Both</think>Now.{said}"):
        for found in responses(agent, tools=CODEX_TOOLS):
            _, _, patch, weather = found.output
            assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a\n"b"')
            assert (weather.namespace, weather.name) == ("mcp__sky__", "weather")
    history = [
        *user("Hi"),
        *(each.to_dict() for each in found.output),
        {"type": "function_call_output", "call_id": weather.call_id, "output": "Rain"},
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
    ]
    with prompts(agent) as read:
        agent.openai.responses.create(model="any", input=history, tools=CODEX_TOOLS)
    tools, _, rest = read[0].partition("<|im_end|>\n")
    shown = [each["function"] for each in json.loads(tools.partition("\n")[2])]
    assert [each["name"] for each in shown] == ["patch", "mcp__sky__weather"]
    assert 'start: "Begin"' in shown[0]["description"]
    answer = f"<think>Both</think>Now.{said}"
    assert rest == turns(("user", "Hi"), ("assistant", answer), ("tool", "Done"), ("tool", "Rain"))


def test_answers_that_follow_each_other_stay_apart(agent):
    def thought(text):
        return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text}]}

    history = [
        {"type": "additional_tools", "tools": [{"type": "web_search"}]},
        *user([{"type": "input_text", "text": "Hi"}]),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "foreign"},
        {"role": "assistant", "content": "One"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Two"}]},
        thought("Deep"),
        {"type": "web_search_call", "status": "completed"},
        {"role": "assistant", "content": "Three"},
    ]
    with prompts(agent) as read:
        agent.openai.responses.create(model="any", input=history)
    answers = ("One", "Two", "<think>Deep</think>Three")
    assert read == [turns(("user", "Hi"), *(("assistant", each) for each in answers))]


def test_an_agents_second_turn_is_cached_despite_a_late_developer_message(agent):
    body = {"model": "any", "instructions": "Be brief. " * 10, "store": False}
    body |= {"include": ["reasoning.encrypted_content"], "extra_body": {"client_metadata": {}}}
    history = [{"role": "developer", "content": "No network."}, *user("Sky?")]
    first = agent.openai.responses.create(input=history, **body)
    history += [*first.output, {"role": "developer", "content": "Network."}, *user("Sea?")]
    second = agent.openai.responses.create(input=history, **body)
    # The answer's last token was never read.
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_schema_from_pydantic_is_followed(llama):
    class Verdict(pydantic.BaseModel):
        is_blue: bool

    body = {"model": "any", "input": "Hi", "text_format": Verdict}
    body["extra_body"] = {"thinking_budget": 2}
    assert isinstance(llama.openai.responses.parse(**body).output_parsed, Verdict)
    with llama.openai.responses.stream(**body) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


@pytest.mark.parametrize("words", [1000, pytest.param(100_000, marks=pytest.mark.full)])
def test_an_overflow_is_a_400_or_the_event_that_codex_knows(llama, words):
    body = {"model": "any", "input": "xq " * words}
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024") as raised:
        llama.openai.responses.create(**body)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")
    with pytest.raises(openai.APIError, match="maximum context length is 1024"):
        list(llama.openai.responses.create(**body, stream=True))
    last = events(llama.http.post(RESPONSES, json=body | {"stream": True}).text)[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"


def test_a_full_context_is_not_the_output_limit(serve, tiny):
    served = serve(tiny("llama"), max_model_len=32)
    body = {"input": "Hi", "max_output_tokens": 32000, "ignore_eos": True}
    last = events(served.http.post(RESPONSES, json=body | {"stream": True}).text)[-1]
    for found in (served.http.post(RESPONSES, json=body).json(), last["response"]):
        assert (found["status"], found["error"]["code"]) == ("failed", "context_length_exceeded")
        assert found["usage"]["total_tokens"] == 32
        assert found["output"][0]["content"][0]["text"]


def test_a_response_repeats_every_setting_with_the_value_in_force(serve, scripted):
    served = serve(scripted, defaults={"top_p": 0.5, "presence_penalty": 0.25})
    tools = [{"type": "function", "name": "clock"}]
    body = {"input": "Hi", "temperature": 0.75, "reasoning": {"effort": "low"}, "tools": tools}
    expected = {
        "temperature": 0.75,
        "top_p": 0.5,
        "presence_penalty": 0.25,
        "frequency_penalty": 0,
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
        "top_logprobs": 0,
        "metadata": {},
        "text": {"format": {"type": "text"}},
        **dict.fromkeys(("previous_response_id", "max_tool_calls", "safety_identifier")),
        "prompt_cache_key": None,
        "reasoning": {"effort": "low", "summary": None},
        "tools": [tools[0] | {"description": None, "parameters": None, "strict": False}],
    }
    found = events(served.http.post(RESPONSES, json=body | {"stream": True}).text)
    for response in (found[0]["response"], found[-1]["response"]):
        assert {key: response[key] for key in expected} == expected
    assert found[0]["response"]["completed_at"] is None
