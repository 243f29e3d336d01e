"""A call whose meaning is plain is a call, and a doubtful one is text.

The replies are model-written. In them `^` stands for Gemma 4's quote token.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.answer.parsing import extract
from tests.answer.test_calls import ARGUMENTS, TOOLS, WIDTHS, answer_to, bare, split
from xrun.answer.calls import CallableTools
from xrun.answer.events import Text, ToolCall
from xrun.answer.tool_parsers import TOOL_PARSERS, write_calls

WRITE, NOW = ("write", {"text": "a b", "count": 3}), ("now", {})
VALUES = '{"text": "a b", "count": 3}'
JSON = f'{{"name": "write", "arguments": {VALUES}}}'
XML = "<function=write>\n<parameter=count>\n3\n</parameter>\n<parameter=text>\na b\n"


def read(call_format, text, widths=(10**6,), finished=True, enforced=()):
    pieces = split(text.replace("^", '<|"|>'), widths)
    shown, calls = extract(CallableTools(call_format, TOOLS, enforced), pieces, finished)
    return shown.replace('<|"|>', "^"), bare(calls)


def hermes(body):
    return "hermes", f"<tool_call>\n{body}\n</tool_call>"


def gemma(body):
    return "gemma4", f"<|tool_call>{body}<tool_call|>"


def qwen(body):
    return "qwen3_coder", f"<tool_call>\n{body}\n</tool_call>"


def harmony(body, name="write"):
    return "harmony", f"<|channel|>commentary to=functions.{name}<|message|>{body}"


PLAIN = [
    *map(hermes, (JSON + "}", JSON + "\n}}", JSON + "]", f"{{{JSON}}}", "{" + JSON, JSON[:-1])),
    *map(hermes, (f"[{JSON}]", f"```json\n{JSON}\n```", JSON.replace('"', "'"))),
    hermes(f'{{{{"name": "write", "arguments": {{{VALUES}}}}}}}'),
    hermes('{name: "functions.write", args: {text: "a b", count: 3,},}'),
    hermes(f'{{"type": "function", "function": {JSON}}}'),
    *map(qwen, (JSON, XML + "</function>", XML + "</parameter>")),
    qwen(f'<function="write">{VALUES}</function>'),
    ("llama3_json", JSON + "}"),
    ("llama3_json", f"<|python_tag|>{JSON}}};"),
    ("granite", f"<|tool_call|>[{JSON}}}]"),
    ("granite", f"<|tool_call|>{JSON}"),
    ("mistral", f"[TOOL_CALLS][{JSON}]}}"),
    ("mistral", f"[TOOL_CALLS]write[ARGS]{VALUES}}}"),
    ("mistral", '[TOOL_CALLS]write(text="a b", count=3)'),
    harmony(VALUES + "}"),
    *map(gemma, ('call:write{count:3,text="a b"}', "call:write{count = 3, text = 'a b',}")),
    *map(gemma, ("call:write(count=3, text=^a b^)", f"call:write({VALUES})")),
    *map(gemma, (":write{count:3,text:^a b^}", "write{count:3,^text^:^a b^}}")),
    *map(gemma, ("call:write{text:a b^,count:3}", "call: write {text:a b,count:3}")),
    *map(gemma, ("call:default_api:write{count:3,text:^a b^", f"call:write{{{VALUES}}}")),
    ("gemma4", "call:write{count:3,text:^a b^}<tool_call|>"),
]
# Only the model's own end of the turn shows that nothing of these is missing.
UNCLOSED = [
    ("hermes", f"<tool_call>\n{JSON}\n"),
    ("hermes", f"<tool_call>\n{JSON[:-1]}"),
    ("llama3_json", JSON[:-1]),
    ("mistral", f"[TOOL_CALLS][{JSON}"),
    harmony(VALUES[:-1]),
    ("gemma4", "<|tool_call>call:write{count:3,text:^a b^}"),
    ("gemma4", "call:write{count:3,text:^a b^}"),
    gemma("call:write{count:3,text:^a b}"),
]
DOUBTFUL = [
    hermes('{"name": "write", "arguments": {"text": "a"}}, "count": 3}'),
    hermes('{"name": "write", "arguments": {"text": "a"}, "count": 3}}'),
    hermes('{"name": "write", "arguments": {"note": {"a": 1, "count": 3}}'),
    hermes('{"name": "write", "arguments": {"text": "a"'),
    hermes('{"name": "write", "arguments": {"text": "say "a""}}'),
    hermes(r'{"name": "write", "arguments": {"text": "C:\dir\new"}}'),
    hermes('{"name": "write", "arguments": {"text": ...}}'),
    hermes('{"name": "disk.write", "arguments": {}}'),
    hermes(f"{JSON} or so"),
    hermes('{"name": "write", "arguments": {"paths": ' + "[" * 500 + "]" * 500 + "}}"),
    ("hermes", JSON),
    ("hermes", f"<tool_call>{JSON} is how to call it."),
    ("mistral", '[TOOL_CALLS]write[ARGS]{"text": "a"}, "count": 3}'),
    harmony('{"text": "a"}, "count": 3}'),
    harmony('{"text": "a'),
    *map(gemma, ("call:write{count:3 text:a}", "call:write{text:a, b}", "call:write(^a^)")),
    *map(gemma, ("call:write{text:^a,count:3}", "call:write{text:...}", "call:erase{}")),
    ("gemma4", "Then call:write{count:3}"),
    ("gemma4", "call:write{count:3} is how to call it."),
    ("gemma4", "call: now"),
    ("gemma4", "<|tool_call>now"),
]


@pytest.mark.parametrize(("call_format", "text"), PLAIN + UNCLOSED)
def test_a_plain_call_is_a_call(call_format, text):
    assert read(call_format, text) == read(call_format, text, [1]) == ("", [WRITE])


@pytest.mark.parametrize(("call_format", "text"), UNCLOSED)
def test_nothing_is_supplied_to_a_call_that_was_cut(call_format, text):
    assert read(call_format, text, finished=False) == (text, [])


@pytest.mark.parametrize(("call_format", "text"), DOUBTFUL)
def test_a_doubtful_call_stays_text(call_format, text):
    assert read(call_format, text) == read(call_format, text, [1]) == (text, [])


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        hermes('{"name": "now", "arguments": null}'),
        *map(gemma, ("call:now", "call:now()")),
        qwen("<function=now>"),
        harmony("", "now"),
        ("mistral", "[TOOL_CALLS]now[ARGS]"),
    ],
)
def test_a_call_may_leave_out_its_empty_arguments(call_format, text):
    assert read(call_format, text, [2]) == ("", [NOW])


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (hermes(r'{"name": "write", "arguments": {"text": "\d+ \"\w\""}}'), r'\d+ "\w"'),
        (hermes(r"""{"name": "write", "arguments": {"text": 'it\'s "\n"'}}"""), 'it\'s "\n"'),
        (gemma("call:write{text:Paris, France^}"), "Paris, France"),
        (gemma("call:write{text:https://a.example/b?c=1^}"), "https://a.example/b?c=1"),
        (gemma("call:write{text:^a=1, b:'2'}^}"), "a=1, b:'2'}"),
    ],
)
def test_the_text_of_an_argument_is_exact(call, text):
    assert read(*call, [3]) == ("", [("write", {"text": text})])


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        ("hermes", f"<tool_call>\n{JSON}\n<tool_call>\n{JSON}\n</tool_call>"),
        hermes(f"{JSON},\n{JSON}"),
        ("qwen3_coder", qwen(XML + "</function>")[1] * 2),
        ("qwen3_coder", f"<tool_call>\n{XML}</parameter>\n</function>\n" * 2),
        ("gemma4", "<|tool_call>call:write{count:3,text:^a b^}" * 2),
    ],
)
def test_the_next_call_closes_one_that_lacks_a_tag(call_format, text):
    assert read(call_format, text) == read(call_format, text, [1]) == ("", [WRITE, WRITE])


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        ("gemma4", "call:write{count:^many^}<tool_call|>"),
        ("llama3_json", "{'name': 'write', 'parameters': {'count': 'many'}}"),
    ],
)
def test_a_call_that_no_grammar_saw_is_not_one_of_a_strict_tool(call_format, text):
    assert read(call_format, text) == ("", [("write", {"count": "many"})])
    assert read(call_format, text, enforced=["write"]) == (text, [])


@pytest.mark.parametrize("call_format", TOOL_PARSERS)
def test_json_in_place_of_calls_may_spell_one(call_format):
    call = write_calls(call_format, [{"name": "now", "arguments": {}}])
    quoted = call.replace('"', "'").replace("\n", " ")
    for text, expected in ((call, [NOW]), (f'{{"example": "{quoted}"}}', [])):
        shown, calls = extract(
            CallableTools(call_format, TOOLS, or_json=True), [text], finished=True
        )
        assert (shown, bare(calls)) == ("" if expected else text, expected)


@settings(max_examples=100, derandomize=True)
@given(st.sampled_from(list(TOOL_PARSERS)), ARGUMENTS, WIDTHS)
def test_tolerance_changes_no_call_that_is_well_formed(call_format, arguments, widths):
    text = write_calls(call_format, [{"name": "write", "arguments": arguments}])
    assert read(call_format, text, widths) == ("", [("write", arguments)])


@settings(max_examples=300, derandomize=True)
@given(st.sampled_from(PLAIN + UNCLOSED + DOUBTFUL), st.data(), WIDTHS, st.booleans())
def test_no_split_changes_the_reading_and_no_text_is_lost(case, data, widths, finished):
    call_format, text = case
    start, end = (data.draw(st.integers(0, len(text))) for _ in range(2))
    text = text[:start] + data.draw(st.text('{}[],:"^ \n\\', max_size=2)) + text[end:]
    shown, calls = read(call_format, text, finished=finished)
    assert read(call_format, text, widths, finished) == (shown, calls)
    assert calls or shown == text or "<|python_tag|>" in text


def test_a_call_comes_before_the_text_that_follows_it(tagged):
    text = f"[TOOL_CALLS]write[ARGS]{VALUES}}} Done.<|im_end|>"
    events = answer_to(tagged, "mistral", text).events
    assert [type(each) for each in events[:2]] == [ToolCall, Text]
    done = answer_to(tagged, "mistral", text, one_call=True).completion
    assert (done.text, bare(done.tool_calls)) == ("", [WRITE])


@pytest.mark.parametrize(("stop", "calls"), [("</tool_call>", [WRITE]), ("3", []), ("4", [])])
def test_only_a_stop_string_that_is_the_closing_tag_closes_a_call(tagged, stop, calls):
    _, text = hermes(JSON.replace("3", "34") if stop.isdigit() else JSON)
    assert (
        bare(answer_to(tagged, "hermes", f"{text}<|im_end|>", stops=[stop]).completion.tool_calls)
        == calls
    )


def test_reasoning_between_calls_and_tags_within_an_argument(tagged):
    quoting = ("write", {"text": "<think>\nx</think>"})
    first, second = (
        write_calls("qwen3_coder", [{"name": name, "arguments": values}])
        for name, values in (quoting, NOW)
    )
    for ending in (f"</think>\n{second}", f"\n{second}\n</think>"):
        text = f"So.\n{first}\n<think>\nAnd.{ending}<|im_end|>"
        done = answer_to(tagged, "qwen3_coder", text).completion
        assert (done.reasoning, done.text, bare(done.tool_calls)) == ("And.", "So.", [quoting, NOW])
