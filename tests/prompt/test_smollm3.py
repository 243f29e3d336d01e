"""Real conversations with a model whose template has no place for past calls or reasoning."""

import json
import subprocess
import sys

import pytest

from tests.prompt.test_histories import SMOLLM3
from xrun import load

pytestmark = pytest.mark.full

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city now.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
ASK, FORECAST = "What is the weather in Oslo?", "Sleet, 37 degrees Fahrenheit"
BRIEF = "Think in one short sentence, then answer in a few words."
SUMS = {"What is 2+3?": "5", "Double it.": "10", "Subtract 1.": "9"}


def assert_the_weather_is_asked_and_used(calls, answer):
    assert [call["function"]["name"] for call in calls] == ["weather"]
    assert json.loads(calls[0]["function"]["arguments"]) == {"city": "Oslo"}
    assert "37" in answer


@pytest.fixture
def converse():
    llm = load(SMOLLM3, quantization="int8", max_model_len=4096, max_num_seqs=2)

    def run(messages, new, last=None, **settings):
        messages.append(new)
        done = llm.generate(messages, temperature=0, max_tokens=600, **settings)
        messages.append(done.message)
        if last:  # After its reasoning the model writes one line break or two, so reuse may end.
            thought = last.token_ids.index(llm.tokenizer.token_id("</think>")) + 1
            assert done.usage.cached_tokens >= last.usage.prompt_tokens + thought
        return done

    return run


def test_three_turns_in_python_each_think_and_read_only_the_last_exchange(converse):
    messages, done = [{"role": "system", "content": BRIEF}], None
    for question, answer in SUMS.items():
        done = converse(messages, {"role": "user", "content": question}, done)
        assert done.reasoning
        assert answer in done.text


def test_a_call_and_its_result_in_python(converse):
    messages = []
    called = converse(messages, {"role": "user", "content": ASK}, tools=TOOLS, think=False)
    result = {"role": "tool", "tool_call_id": called.tool_calls[0]["id"], "content": FORECAST}
    done = converse(messages, result, tools=TOOLS, think=False)
    # Only the token that ended the call is not in the cache.
    said = called.usage.prompt_tokens + called.usage.completion_tokens
    assert done.usage.cached_tokens == said - 1
    assert_the_weather_is_asked_and_used(called.tool_calls, done.text)


@pytest.fixture
def chat(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "xrun", "chat", "-m", SMOLLM3, "-q", "int8", "--json"]
        command += ["--max-model-len", "4096", "--temperature", "0", "--max-tokens", "600"]
        command += ["--no-stdin", "--session", tmp_path / "chat.json", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "leaves out" not in done.stderr
        return json.loads(done.stdout)

    return run


def test_a_call_and_its_result_from_the_shell(chat, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    called = chat("--tools", tools, "--no-think", ASK)
    done = chat("--tools", tools, "--no-think", "--tool-result", FORECAST)
    assert_the_weather_is_asked_and_used(called["tool_calls"], done["text"])


def test_three_turns_from_the_shell_each_think(chat):
    for question, answer in SUMS.items():
        done = chat("--system", BRIEF, question)
        assert done["reasoning"]
        assert answer in done["text"]
