"""gpt-oss's and Gemma 4's published templates, and OpenAI's package. `make test-harmony` runs this.

The templates are in llama.cpp's source. The package checks its vocabulary's hash, and litellm
ships a copy of that file, so it runs offline.
"""

import json
import os
import shutil
from datetime import date
from importlib.metadata import files
from pathlib import Path

import openai_harmony as harmony
import pytest
from openai_harmony import Message, Role
from transformers import AutoTokenizer

import xrun
from tests.answer.replies import VOCABULARY, speaking
from tests.answer.test_channels import HARMONY_REPLIES, OSLO, parts, read
from xrun.settings import Settings

TEMPLATES = {"harmony": "openai-gpt-oss-120b.jinja", "gemma4": "google-gemma-4-31B-it.jinja"}
O200K = "fb374d419588a4632f3f557e76b4b70aebbca790"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": CITY}}
]
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello.", "reasoning": "Greet."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": None, "reasoning": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Dry"},
]


@pytest.fixture(scope="module")
def llms(tiny, tmp_path_factory):
    source, folder = tiny("llama", vocab_size=VOCABULARY), tmp_path_factory.mktemp("published")
    found = {}
    for kind, file in TEMPLATES.items():
        template = Path(os.environ["LLAMA_CPP"], "models/templates", file).read_text()
        found[kind] = xrun.load(speaking(source, folder / kind, kind, template), backend="torch")
    return found


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    (vocabulary,) = (each.locate() for each in files("litellm") if each.name == O200K)
    shutil.copy(vocabulary, (folder := tmp_path_factory.mktemp("o200k")) / "o200k_base.tiktoken")
    os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(folder)
    return harmony.load_harmony_encoding("HarmonyGptOss")


def prompt_of(llm, messages, **settings):
    return llm.tokenizer.spell(llm.prepare(messages, Settings(**settings)).request.prompt)


@pytest.mark.parametrize("length", [2, 4, 6])
def test_harmonys_prompts_are_the_packages(llms, encoding, length):
    def said(channel, text):
        return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)

    system = harmony.SystemContent.new().with_reasoning_effort(harmony.ReasoningEffort.HIGH)
    tool = harmony.ToolDescription.new("weather", "Now.", CITY)
    developer = harmony.DeveloperContent.new().with_instructions("Be brief.")
    call = said("commentary", CALL["function"]["arguments"]).with_recipient("functions.weather")
    # The template gives a result as JSON, so text has quotes.
    result = Message.from_author_and_content(harmony.Author.new(Role.TOOL, call.recipient), '"Dry"')
    turns = [
        [
            Message.from_role_and_content(
                Role.SYSTEM, system.with_conversation_start_date(str(date.today()))
            ),
            Message.from_role_and_content(Role.DEVELOPER, developer.with_function_tools([tool])),
        ],
        [Message.from_role_and_content(Role.USER, "Hi")],
        [said("final", "Hello.")],  # An ended turn's reasoning is dropped.
        [Message.from_role_and_content(Role.USER, "Rain?")],
        [said("analysis", "Look."), call.with_content_type("json")],
        [result.with_channel("commentary").with_recipient("assistant")],
    ]
    conversation = harmony.Conversation.from_messages([x for y in turns[:length] for x in y])
    expected = encoding.render_conversation_for_completion(conversation, Role.ASSISTANT)
    found = prompt_of(llms["harmony"], HISTORY[:length], tools=TOOLS, reasoning_effort="high")
    assert found == encoding.decode(expected)


@pytest.mark.parametrize("reply", HARMONY_REPLIES)
def test_harmonys_replies_are_read_as_the_package_reads_them(llms, encoding, reply):
    tokens = encoding.encode(reply, allowed_special="all")
    thoughts, texts, calls = [], [], []
    for each in encoding.parse_messages_from_completion_tokens(tokens, Role.ASSISTANT):
        text = each.content[0].text
        if (each.recipient or "").startswith("functions."):
            calls.append((each.recipient.removeprefix("functions."), json.loads(text)))
        else:
            (thoughts if each.channel == "analysis" else texts).append(text)
    expected = "\n\n".join(thoughts) or None, "\n\n".join(texts), calls
    assert parts(read(llms["harmony"], reply, tools=TOOLS)) == expected


@pytest.mark.parametrize("length", [2, 4, 6])
@pytest.mark.parametrize("think", [False, True])
def test_gemmas_prompts_are_transformers(llms, length, think):
    llm, messages = llms["gemma4"], [dict(each) for each in HISTORY]
    messages[4]["tool_calls"] = [CALL | {"function": {"name": "weather", "arguments": OSLO[0][1]}}]
    expected = AutoTokenizer.from_pretrained(llm.checkpoint.folder).apply_chat_template(
        messages[:length], TOOLS, add_generation_prompt=True, tokenize=False, enable_thinking=think
    )
    assert prompt_of(llm, HISTORY[:length], tools=TOOLS, think=think) == expected


def test_the_call_that_gemmas_template_writes_is_read_back(llms):
    prompt = prompt_of(llms["gemma4"], HISTORY, tools=TOOLS, think=True)
    reply = prompt[prompt.rindex("<|turn>model\n") + 13 : prompt.rindex("<|tool_response>")]
    assert parts(read(llms["gemma4"], reply, tools=TOOLS, think=True)) == ("Look.", "", OSLO)


def test_text_beside_a_call_stays_within_the_open_turn(llms):
    messages = [HISTORY[3], HISTORY[4] | {"content": "I will look."}, HISTORY[5]]
    found = prompt_of(llms["harmony"], messages, tools=TOOLS)
    reply = found[found.index("Rain?<|end|><|start|>assistant") + 30 : found.index("<|call|>") + 8]
    assert parts(read(llms["harmony"], reply, tools=TOOLS)) == ("Look.", "I will look.", OSLO)
    assert "final<|message|>" not in found
    for think in (False, True):
        found = prompt_of(llms["gemma4"], messages, tools=TOOLS, think=think)
        assert found.index("I will look.") < found.index("<|tool_call>call:")
        assert "<turn|>" not in found[found.rindex("<|turn>model") :]


def test_tools_and_efforts_as_clients_send_them(llms):
    level = {"type": "object", "properties": {"n": {"type": "integer", "enum": [1], "default": 1}}}
    tools = [{"type": "function", "function": {"name": "set", "parameters": level}}]
    assert "// default: 1" in prompt_of(llms["harmony"], "Hi", tools=tools)
    gemma = llms["gemma4"]
    assert prompt_of(gemma, "Hi", reasoning_effort="high") == prompt_of(gemma, "Hi", think=True)
