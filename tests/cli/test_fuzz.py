"""A spoiled batch row or session gets an answer or a clear refusal, and nothing is lost."""

import copy
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.plan.test_fuzz import ODD, put

CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {}}}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": [{"type": "text", "text": "Add"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "1"},
    {"role": "assistant", "content": "One"},
]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
NUMBERS = {"temperature": 1, "top_k": 2, "top_p": 0.5, "seed": 1, "max_completion_tokens": 2}
ROWS = [
    {"url": "/v1/chat/completions", "body": {"messages": MESSAGES[:4], "tools": [TOOL], **NUMBERS}},
    {"prompt": "Hi", "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"prompt": "Hi", "stop": ["a"], "logprobs": True, "top_logprobs": 1, "tool_choice": "none"},
    {"custom_id": 7.5, "prompt": "Hi", "system": "S", "chat_template_kwargs": {"a": 1}, "n": 1},
]
TEMPLATE = """{{ tools | default('') | string | length }}{% for message in messages %}
{{ message.role }}{{ message.content }}{% for call in message.tool_calls | default([]) %}
<tool_call>{"arguments": {{ call.function.arguments | tojson }}}{% endfor %}{% endfor %}"""
VALUES = [*ODD, "\ud800", "\0", "user", "tool", "<|im_end|>", [{"role": "user"}], [CALL]]
shared_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("fuzz") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths(value[key], (*path, key))


@st.composite
def spoiled(draw, originals):
    """JSON text with one odd value, or with one run of bytes replaced."""
    value = copy.deepcopy(draw(st.sampled_from(originals)))
    if draw(st.integers(0, 4)):
        put(value, draw(st.sampled_from(list(paths(value)))), draw(st.sampled_from(VALUES)))
        return json.dumps(value).encode()
    text = json.dumps(value).encode()
    at = draw(st.integers(2, len(text)))
    junk = draw(st.binary(max_size=3)).replace(b"\n", b"")
    return text[:at] + junk + text[at + draw(st.sampled_from([0, 1, 5, len(text)])) :]


@settings(shared_fixtures, max_examples=8)
@given(st.lists(spoiled(ROWS), min_size=40, max_size=40))
def test_each_spoiled_row_gets_a_line_and_spares_the_others(xrun, model, tmp_path, rows):
    good = [json.dumps(row).encode() for row in ROWS[:3]]
    mended = [row.decode(errors="replace").encode() for row in rows]
    if mended != rows:
        (tmp_path / "rows").write_bytes(b"\n".join([*good, *rows]))
        code, out, err = xrun("batch", "-i", tmp_path / "rows", model=model)
        assert (code, out, "not valid UTF-8: line" in err) == (2, "", True)
    (tmp_path / "rows").write_bytes(b"\n".join([*good, *mended, *good]))
    options = ("--max-tokens", 2, "--max-model-len", 200)
    code, out, err = xrun("batch", "-i", tmp_path / "rows", *options, model=model)
    assert code in (0, 5), err
    lines = sorted(map(json.loads, out.splitlines()), key=lambda line: line["xrun"]["row"])
    assert [line["xrun"]["row"] for line in lines] == list(range(1, len(rows) + 7))
    assert all(line["response"] for line in lines[:3] + lines[-3:])
    assert all(line["response"] or "\n" not in line["error"]["message"] for line in lines)


@settings(shared_fixtures, max_examples=60)
@given(spoiled([{"version": 1, "messages": MESSAGES}]))
def test_a_spoiled_session_goes_on_or_is_left_as_it_is(xrun, model, tmp_path, text):
    (file := tmp_path / "session").write_bytes(text)
    options = ("--max-tokens", 1, "--no-stdin", "--quiet")
    code, _, err = xrun("chat", "More", "--session", file, *options, model=model)
    if code:
        assert (code, file.read_bytes()) == (2, text), err
        assert len(err.splitlines()) <= 2
    else:
        *earlier, question, _ = json.loads(file.read_bytes())["messages"]
        assert question == {"role": "user", "content": "More"}
        assert earlier == json.loads(text)["messages"]
