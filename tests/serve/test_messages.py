"""/v1/messages, through Anthropic's own package and as Claude Code uses it."""

import json

import anthropic
import pydantic
import pytest

from tests.release.scripted import ANSWER, REASONING
from tests.serve.protocols import MESSAGES, TOOL, calling, messages, prompts, turns
from tests.serve.served import user

CALLS = calling("weather", city="Oslo") + calling("weather", city="Rome")


def blocks(message):
    keys = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [(each.type, getattr(each, keys[each.type])) for each in message.content]


def all_input(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_the_text_is_that_of_the_command_and_of_transformers(llama, xrun, expect):
    _, out, _ = xrun("chat", "--no-stdin", "--json", "--max-tokens", 8, "--system", "Be", "Hi")
    expected = expect("Hi", system="Be")
    for found in messages(llama, system="Be", max_tokens=8):
        assert found.content[0].text == json.loads(out)["text"] == expected.text
        assert (found.stop_reason, found.stop_sequence) == ("max_tokens", None)
        assert (all_input(found.usage), found.usage.output_tokens) == (len(expected.prompt), 8)


def test_tokens_are_counted_as_they_are_read_and_beyond_the_context(agent, llama, expect):
    body = {"model": "any", "system": "Be", "messages": user("Hi"), "tools": [TOOL]}
    read = all_input(agent.anthropic.messages.create(**body, max_tokens=1).usage)
    assert agent.anthropic.messages.count_tokens(**body).input_tokens == read
    count = llama.anthropic.beta.messages.count_tokens(model="any", messages=user("xq " * 500))
    assert count.input_tokens == len(expect("xq " * 500, count=1).prompt) > 1024


@pytest.mark.parametrize(
    ("thinking", "thought"),
    [
        ({"type": "adaptive"}, REASONING),
        ({"type": "enabled", "budget_tokens": 1024}, REASONING),
        ({"type": "enabled", "budget_tokens": 1}, REASONING[0]),
        ({"type": "disabled"}, None),
    ],
)
def test_thinking_is_a_signed_block_within_its_budget(agent, thinking, thought):
    for found in messages(agent, thinking=thinking, output_config={"effort": "high"}):
        assert blocks(found) == [("thinking", thought)] * bool(thought) + [("text", ANSWER)]
        assert all(each.signature for each in found.content[:-1])
        assert found.stop_reason == "end_turn"


def test_the_stop_sequence_that_was_met_is_named(agent):
    for found in messages(agent, stop_sequences=["blue", "s b", "Hm"]):
        assert blocks(found) == [("thinking", REASONING), ("text", "It i")]
        assert (found.stop_reason, found.stop_sequence) == ("stop_sequence", "s b")


def test_calls_are_blocks_and_parallel_ones_can_be_turned_off(agent):
    tools = [{"type": "web_search_20250305", "name": "web_search"}, TOOL]
    expected = [("text", "Now."), ("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "Rome"})]
    with agent.saying(f"Now.{CALLS}"):
        for found in messages(agent, tools=tools):
            assert (blocks(found), found.stop_reason) == (expected, "tool_use")
            assert len({each.id for each in found.content[1:]}) == 2
        choice = {"type": "auto", "disable_parallel_tool_use": True}
        for found in messages(agent, tools=tools, tool_choice=choice):
            assert blocks(found) == expected[:2]


@pytest.mark.parametrize("case", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_a_choice_of_tool_and_a_strict_schema_are_kept(agent, case):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
    strict = TOOL | {"input_schema": schema | {"additionalProperties": False}, "strict": True}
    tools, choice = [
        ([TOOL, strict | {"name": "other"}], {"type": "tool", "name": "other"}),
        ([strict], {"type": "auto"}),
        ([strict | {"strict": False}], {"type": "any"}),
    ][case]
    choice["disable_parallel_tool_use"] = True
    for found in messages(agent, tools=tools, tool_choice=choice):
        call = found.content[-1]
        assert (call.name, call.input) == (tools[-1]["name"], {"city": "Rome"})
    for found in messages(agent, tools=[TOOL], tool_choice={"type": "none"}):
        assert blocks(found)[-1] == ("text", ANSWER)


@pytest.mark.full
def test_what_the_limit_cuts_is_neither_a_call_nor_content(agent):
    with agent.saying(CALLS.replace("Oslo", "Bergen")):
        for found in messages(agent, tools=[TOOL], max_tokens=36):
            assert (found.stop_reason, [x.type for x in found.content]) == ("max_tokens", ["text"])
    for found in messages(agent, max_tokens=2):
        assert (found.stop_reason, blocks(found)) == ("max_tokens", [("thinking", "H")])


def test_an_answer_and_its_results_go_back_as_they_were(agent):
    body = {"model": "any", "max_tokens": 500, "tools": [TOOL]}
    with agent.saying(said := f"<think>Both</think>Now.{CALLS}"):
        answer = agent.anthropic.messages.create(messages=user("Hi"), **body).content
    oslo, rome = ({"type": "tool_result", "tool_use_id": each.id} for each in answer[2:])
    results = [
        rome | {"content": "Down", "is_error": True},
        oslo | {"content": [{"type": "text", "text": "Rain"}]},
        {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}},
    ]
    foreign = {"type": "redacted_thinking", "data": "foreign"}
    history = [*user("Hi"), {"role": "assistant", "content": [foreign, *answer]}, *user(results)]
    with prompts(agent) as read:
        agent.anthropic.messages.create(messages=history, **body)
    after = ("tool", "Rain"), ("tool", "Error:\nDown"), ("user", "And?")
    assert read[0].endswith(turns(("user", "Hi"), ("assistant", said), *after) + "!")


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_second_turn_is_cached_despite_attribution_and_a_late_system_message(agent, in_blocks):
    def ask(history, number):
        lines = [f"x-anthropic-billing-header: cc_version=2.1; cch={number};", "Be brief. " * 10]
        system = [{"type": "text", "text": x} for x in lines] if in_blocks else "\n".join(lines)
        body = {"model": "any", "max_tokens": 500, "context_management": {"edits": []}}
        return agent.anthropic.beta.messages.create(system=system, messages=history, **body)

    with prompts(agent) as read:
        first = ask(history := user(f"Sky {in_blocks}?"), 1)
    assert read == [turns(("system", "Be brief. " * 10), ("user", f"Sky {in_blocks}?"))]
    history += [{"role": "assistant", "content": first.content}, *user("Sea?")]
    second = ask([*history, {"role": "system", "content": "Hurry."}], 2)
    # The answer's last token was never read.
    known = all_input(first.usage) + first.usage.output_tokens - 1
    assert second.usage.cache_read_input_tokens >= known > second.usage.input_tokens


@pytest.mark.full
def test_a_schema_from_pydantic_is_followed(llama):
    class Verdict(pydantic.BaseModel):
        is_blue: bool

    body = {"model": "any", "messages": user("Hi"), "max_tokens": 99, "output_format": Verdict}
    body["thinking"] = {"type": "enabled", "budget_tokens": 2}
    assert isinstance(llama.anthropic.messages.parse(**body).parsed_output, Verdict)
    with llama.anthropic.messages.stream(**body) as stream:
        assert isinstance(stream.get_final_message().parsed_output, Verdict)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_a_400_in_anthropics_words(llama, stream):
    words = r"prompt is too long: \d{4} tokens > 1023 maximum"
    with pytest.raises(anthropic.BadRequestError, match=words) as raised:
        llama.anthropic.messages.create(
            model="any", messages=user("xq " * 500), max_tokens=9, stream=stream
        )
    found = anthropic.types.ErrorResponse.model_validate(raised.value.body)
    assert found.error.type == "invalid_request_error"


def test_a_full_context_is_not_the_output_limit(serve, tiny):
    served = serve(tiny("llama"), defaults={"ignore_eos": True}, max_model_len=32)
    for found in messages(served, max_tokens=9000):
        assert found.stop_reason == "model_context_window_exceeded"
        assert all_input(found.usage) + found.usage.output_tokens == 32
    found = served.http.post(MESSAGES, json={"messages": user("Hi"), "max_tokens": 32000})
    assert found.json()["stop_reason"] == "model_context_window_exceeded"
