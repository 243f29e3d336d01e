"""Chat's custom tools, and what every API takes beside tools and in their results."""

import base64
import json
import shutil

import openai
import pytest

from tests.release.scripted import ANSWER, CALL, FILES, TOOLS
from tests.serve.protocols import FUNCTION, MESSAGES, RESPONSES, TOOL, calling, prompts, turns
from tests.serve.served import Served, data_lines, user
from tests.serve.test_protocols import LEAST, PDF, URL, image_block

CHAT = "/v1/chat/completions"
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edits."}}
NOTE = "data:text/plain;base64," + base64.b64encode("Rain, café".encode()).decode()
SCAN = "data:application/pdf;base64,JVBERg=="
# What a tool may return in each API. The first is a plain text, and the model reads no other.
BLOCKS = {
    CHAT: [
        {"type": "file", "file": {"file_data": NOTE}},
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": SCAN}},
        {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}},
    ],
    RESPONSES: [
        {"type": "input_file", "file_data": NOTE},
        {"type": "input_image", "image_url": URL},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "input_file", "filename": "a.pdf", "file_data": SCAN},
        {"type": "input_file", "file_data": "data:text/plain;base64,/w=="},
        {"type": "input_video", "video_url": "a.mp4"},
    ],
    MESSAGES: [
        {"type": "document", "source": {"type": "text", "data": "Rain, café"}},
        image_block(URL),
        {"type": "image", "source": {"type": "file", "file_id": "file_1"}},
        {"type": "image", "source": {"type": "newer"}},
        PDF,
        {"type": "browser_state", "tabs": []},
    ],
}


@pytest.fixture(scope="module")
def text_only(tiny, tmp_path_factory):
    """A model without a vision tower, whose template shows calls and results."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("text") / "model")
    shutil.copy(FILES / "model" / "chat_template.jinja", folder)
    yield (served := Served(folder))
    served.close()


def after_result(path, blocks, beside=()):
    """A history in which a tool has returned these blocks, and then a new question."""
    if path == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": blocks}
        return {"input": [*user("Hi"), call, result, *user("And?")]}
    if path == MESSAGES:
        call = {"content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]}
        (result,) = user([{"type": "tool_result", "tool_use_id": "a", "content": blocks}, *beside])
    else:
        call = {"tool_calls": [{"id": "a", "function": {"name": "weather", "arguments": "{}"}}]}
        result = {"role": "tool", "tool_call_id": "a", "content": blocks}
    return {"messages": [*user("Hi"), {"role": "assistant", **call}, result, *user("And?")]}


def prompt_of(served, path, body):
    with prompts(served) as read:
        found = served.http.post(path, json=body | {"max_tokens": 1})
    assert found.status_code == 200, found.text
    return read[0]


@pytest.mark.filterwarnings("ignore:The model gets a note")
@pytest.mark.parametrize("path", BLOCKS)
def test_what_a_text_model_cannot_read_in_a_result_is_a_note(text_only, path):
    read = prompt_of(text_only, path, after_result(path, BLOCKS[path]))
    assert read.count("cannot read") == len(BLOCKS[path]) - 1
    assert read.index("Rain, café") < read.index("cannot read") < read.index("And?")


@pytest.mark.filterwarnings("ignore:The model gets a note")
def test_so_is_what_claude_code_puts_beside_a_result(text_only, agent):
    body = after_result(MESSAGES, "Read.", beside=[PDF, image_block(URL)])
    assert prompt_of(text_only, MESSAGES, body).count("cannot read") == 2
    read = prompt_of(agent, MESSAGES, body)
    assert (read.count("cannot read"), "user\n<|vision_start|>" in read) == (1, True)


def test_a_users_plain_document_is_its_text(agent):
    content = {"type": "content", "content": [{"type": "text", "text": "Two"}]}
    found = {"type": "search_result", "title": "B", "source": "b.md", "content": "Three"}
    blocks = [BLOCKS[MESSAGES][0], {"type": "document", "title": "A", "source": content}, found]
    read = prompt_of(agent, MESSAGES, {"messages": user(blocks)})
    assert read == turns(("user", "Rain, café\nA\nTwo\nB\nb.md\nThree"))


def test_a_custom_tools_call_comes_in_its_form_and_goes_back(agent):
    said = calling("patch", input='a\n"b"') + calling("weather", city="Oslo")
    body = {"model": "any", "messages": user("Hi"), "tools": [PATCH, *TOOLS]}
    with agent.saying(said):
        whole = agent.openai.chat.completions.create(**body).to_dict()
        with agent.openai.chat.completions.stream(**body) as stream:
            chunks = [x.chunk.to_dict(warnings=False) for x in stream if x.type == "chunk"]
    message = openai.types.chat.ChatCompletion.model_validate(whole).choices[0].message
    patch, weather = message.tool_calls
    assert (patch.custom.name, patch.custom.input, weather.type) == ("patch", 'a\n"b"', "function")
    streamed = [x for each in chunks for x in each["choices"][0]["delta"].get("tool_calls", ())]
    assert (streamed[0]["type"], streamed[0]["custom"]) == ("custom", patch.custom.to_dict())
    results = [{"role": "tool", "tool_call_id": x.id, "content": "Ok"} for x in (patch, weather)]
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    body["messages"] += [message.to_dict(), *results, refusal, *user("Why?")]
    after = ("tool", "Ok"), ("tool", "Ok"), ("assistant", "No."), ("user", "Why?")
    assert turns(("assistant", said), *after) in prompt_of(agent, CHAT, body)


def test_a_custom_tool_can_be_chosen_and_keeps_to_its_regex(agent):
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{3}"}}
    named = {"type": "custom", "custom": {"name": "pin"}}
    tools = [*TOOLS, {"type": "custom", "custom": {"name": "pin", "format": form}}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed):
        found = agent.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False).json()
        (call,) = found["choices"][0]["message"]["tool_calls"]
        assert (len(call["custom"]["input"]), call["custom"]["input"].isdigit()) == (3, True)


def test_allowed_tools_leave_the_prompt_as_it_is(agent):
    body = {"input": "Hi", "tools": [FUNCTION, FUNCTION | {"name": "other"}]}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [FUNCTION]}
    chosen = prompt_of(agent, RESPONSES, body | {"tool_choice": choice})
    assert chosen == prompt_of(agent, RESPONSES, body)


def test_a_schema_may_stand_beside_tools(agent):
    form = {"type": "json_schema", "schema": {"type": "boolean"}}
    for path, body in {
        CHAT: {"messages": user("Hi"), "tools": TOOLS, "response_format": form},
        RESPONSES: LEAST[RESPONSES] | {"tools": [FUNCTION], "text": {"format": form}},
        MESSAGES: LEAST[MESSAGES] | {"tools": [TOOL], "output_config": {"format": form}},
    }.items():
        found = agent.http.post(path, json=body | {"parallel_tool_calls": False})
        assert found.status_code == 200, found.text
        assert json.loads(CALL)["arguments"]["city"] in found.text


def test_reasoning_can_be_left_out_of_a_chat(agent):
    message = agent.chat(reasoning={"exclude": True}).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": ANSWER, "refusal": None}
    chunks = data_lines(agent.chat(include_reasoning=False, stream=True).text)
    assert {key for x in chunks for key in x["choices"][0]["delta"]} == {"role", "content"}


def test_a_synonym_is_held_to_the_servers_limits(agent):
    found = agent.chat(options={"stop": ["a"] * 65})
    assert (found.status_code, found.json()["error"]["code"]) == (400, "limit_exceeded")


@pytest.mark.parametrize("path", [CHAT, *(pytest.param(x, marks=pytest.mark.full) for x in LEAST)])
def test_a_salt_keeps_prefixes_apart(agent, path):
    def cached(salt):
        text = f"A long secret of {path}. " * 9
        body = {"input": text} if path == RESPONSES else {"messages": user(text)}
        usage = agent.http.post(path, json=body | {"cache_salt": salt}).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached(x + path) > 0 for x in ("ours", "theirs", "ours")] == [False, False, True]
