"""Calls come out of the text however it is split, and go back in as the template wants them."""

import copy
import gc
import json
import weakref

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.answer.parsing import answer_for, extract
from tests.support.real_files import real_file
from xrun.answer.calls import CallableTools
from xrun.answer.events import Text, ToolCall
from xrun.answer.reasoning import find_tags
from xrun.answer.tool_parsers import TOOL_PARSERS, choose_call_format, write_calls
from xrun.engine.request import Update
from xrun.errors import UsageError
from xrun.prompt.messages import to_messages
from xrun.settings import Settings

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "paths": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"code": {"enum": ["1", "2"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "write", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": "Ends with <|im_end|>"}},
]
TURNS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}{{ '\\n' + m.content }}"
    "{% if 'tool_calls' in m %}{% set call = m.tool_calls[0].function %}CALL{% endif %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CALLS = {
    "qwen3_coder": "<tool_call>\n<function={{ call.name }}>\n"
    "{% for key, value in call.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "hermes": '<tool_call>\n{"name": "{{ call.name }}", '
    '"arguments": {{ call.arguments | tojson }}}\n</tool_call>',
    "mistral": '[TOOL_CALLS][{"name": "{{ call.name }}", '
    '"arguments": {{ call.arguments | tojson }}, "id": "abcdefghi"}]',
    "mistral_args": "[TOOL_CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "granite": '<|tool_call|>[{"name": "{{ call.name }}", '
    '"arguments": {{ call.arguments | tojson }}}]',
    "llama3_json": '{# ipython #}{"name": "{{ call.name }}", '
    '"parameters": {{ call.arguments | tojson }}}',
}
REAL = {
    "qwen3-coder-30b-a3b/tokenizer_config.json": "qwen3_coder",
    "qwen3-coder-30b-a3b/chat_template.later.jinja": "qwen3_coder",
    "qwen3.8-27b/chat_template.jinja": "qwen3_coder",
    "llama-3.1-8b-instruct/chat_template.jinja": "llama3_json",
}
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "</parameter>", "</function>", "<tool", "<", "{", "}", '"'),
    *("\n", " ", "a", "7", "é🙂", "\\", ";", "true"),
]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)
DAMAGE = TEXT | st.sampled_from(["[TOOL_CALLS]", "[ARGS]", "<|tool_call|>", "<function=", "[", "]"])
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": TEXT,
        "count": st.integers(-9, 99),
        "force": st.booleans(),
        "paths": st.lists(TEXT | st.none(), max_size=2),
    },
)
WIDTHS = st.lists(st.integers(1, 15), min_size=1, max_size=6)


def written(call_format, name, arguments):
    if call_format == "qwen3_coder":
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        lines = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
        return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"
    if call_format == "hermes":
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    if call_format == "mistral":
        return f"[TOOL_CALLS] {json.dumps([{'name': name, 'arguments': arguments}])}"
    if call_format == "mistral_args":
        return f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}"
    if call_format == "granite":
        return f"<|tool_call|>{json.dumps([{'arguments': arguments, 'name': name}])}"
    return json.dumps({"name": name, "parameters": arguments})


def split(sequence, widths):
    at = 0
    while at < len(sequence):
        for width in widths:
            if at < len(sequence):
                yield sequence[at : (at := at + width)]


def bare(calls):
    return [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]


def read(call_format, text, widths=(10**6,)):
    shown, calls = extract(CallableTools(call_format, TOOLS), split(text, widths), finished=False)
    return shown, bare(calls)


def answer_to(tokenizer, call_format, text, widths=(1,), finish="stop", **how):
    runs = list(split(tuple(tokenizer.encode(text)), widths))
    tags, calls = find_tags(tokenizer, [], 0), CallableTools(call_format, TOOLS)
    answer = answer_for(tokenizer, tags=tags, calls=calls, **how)
    for number, run in enumerate(runs, 1):
        answer.take(
            Update(request_id=0, tokens=run, finish=finish if number == len(runs) else None)
        )
    return answer


def with_template(tokenizer, template):
    changed = copy.copy(tokenizer)
    changed.chat_template = template
    return changed


@settings(max_examples=50)
@given(st.sampled_from(list(CALLS)), st.lists(ARGUMENTS, min_size=1, max_size=2), WIDTHS)
def test_calls_come_out_whole_at_any_split(tagged, call_format, calls, widths):
    before, between = ("", "; ") if call_format == "llama3_json" else ("Let me <see>.", "\n")
    output = between.join(written(call_format, "write", arguments) for arguments in calls)
    # The detokenizer skips a special token that is not one of this format's tags.
    foreign = {"<tool_call>", "</tool_call>"} - set(TOOL_PARSERS[call_format].tags)
    assume(all(tagged.decode(tagged.encode(tag)) for tag in foreign if tag in output))
    thought = written(call_format, "now", {})
    text = f"<think>{thought}</think>{before}\n\n{output}\n<|im_end|>"
    answer = answer_to(tagged, call_format, text, widths)
    done = answer.completion
    assert bare(done.tool_calls) == [("write", arguments) for arguments in calls]
    assert "".join(x.text for x in answer.events if isinstance(x, Text)) == before
    assert [x.call for x in answer.events if isinstance(x, ToolCall)] == answer.tool_calls
    assert (done.reasoning, done.finish_reason, done.unanswered) == (thought, "tool_calls", False)
    assert (done.message["content"], done.message["tool_calls"]) == (
        before or None,
        done.tool_calls,
    )
    assert len({call["id"] for call in done.tool_calls}) == len(calls)


@pytest.mark.parametrize("call_format", CALLS)
def test_what_is_written_for_a_model_reads_back(call_format):
    calls = [("write", {"text": 'é "a"\nb', "count": 3, "paths": [None]}), ("now", {})]
    text = write_calls(call_format, [{"name": name, "arguments": values} for name, values in calls])
    assert read(call_format, text, [1]) == ("", calls)


@pytest.mark.parametrize(
    ("call_format", "text", "shown"),
    [
        ("qwen3_coder", "Wait.\n\n<function=now>\n</function>\n</tool_call>", "Wait."),
        ("qwen3_coder", "<function=now>\n</function>\nDone.", "Done."),
        ("qwen3_coder", "<tool_call>\n<function=now>\n</function>\n", ""),
        ("granite", '<tool_call>[{"arguments": {}, "name": "now"}]', ""),  # Granite 3.1's own
        ("mistral", "Wait.[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}", "Wait."),
        ("mistral", "[TOOL_CALLS]now{}", ""),
        ("llama3_json", 'Wait. <|python_tag|>{"name": "now", "parameters": {}}', "Wait."),
    ],
)
def test_other_spellings_of_a_call(tagged, call_format, text, shown):
    done = answer_to(tagged, call_format, f"{text}<|im_end|>").completion
    assert (done.text, bare(done.tool_calls)) == (shown, [("now", {})])


def test_code_after_llamas_tag_is_text_without_it(tagged):
    assert answer_to(tagged, "llama3_json", "<|python_tag|>f(1)<|im_end|>").text == "f(1)"


@pytest.mark.parametrize("widths", [[1], [7], [999]])
@pytest.mark.parametrize("call_format", CALLS)
@pytest.mark.parametrize(
    ("ending", "finish", "counts"),
    [
        ("\n<|im_end|>", "stop", True),
        ("\n</think>\n\n<|im_end|>", "stop", True),
        ("\n</think>\n\nNo need.<|im_end|>", "stop", False),
        (" Or not.</think><|im_end|>", "stop", False),
        ("", "length", False),
    ],
)
def test_a_call_that_ends_the_reasoning_and_the_output_counts(
    tagged, call_format, ending, finish, counts, widths
):
    call = "<|python_tag|>" * (call_format == "llama3_json") + written(call_format, "now", {})
    answer = answer_to(tagged, call_format, f"<think>I ask.\n{call}{ending}", widths, finish)
    done, kinds = answer.completion, [type(event).__name__ for event in answer.events]
    assert bare(done.tool_calls) == [("now", {})] * counts
    assert done.finish_reason == ("tool_calls" if counts else finish)
    assert (
        done.reasoning == "I ask." if counts else written(call_format, "now", {}) in done.reasoning
    )
    assert kinds[:-1] == sorted(kinds[:-1])  # Reasoning, Text, ToolCall


@pytest.mark.parametrize("call_format", CALLS)
def test_a_call_that_is_cut_off_is_none(tagged, call_format):
    text = written(call_format, "write", {"text": "long"}).partition("long")[0]
    done = answer_to(tagged, call_format, text, finish="length").completion
    assert (done.text, done.tool_calls, done.finish_reason) == (text, [], "length")


@pytest.mark.parametrize("widths", [[1], [999]])
@pytest.mark.parametrize("call_format", CALLS)
def test_the_first_call_can_end_the_answer(tagged, call_format, widths):
    text = write_calls(call_format, [{"name": name, "arguments": {}} for name in ("now", "write")])
    done = answer_to(tagged, call_format, f"{text}<|im_end|>", widths, one_call=True).completion
    assert (done.text, bare(done.tool_calls)) == ("", [("now", {})])
    assert done.finish_reason == "tool_calls"


def test_an_answer_dropped_inside_a_call_is_freed_without_the_collector(byte_level):
    gc.disable()
    try:
        text = '<think>Hm</think><tool_call>{"name": "wri'
        answer = answer_to(byte_level, "hermes", text, finish=None)
        references = [weakref.ref(answer), weakref.ref(answer._prepared.calls)]
        del answer
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_mention_of_the_tag_holds_nothing_back():
    text = "Use <tool_call> tags"
    assert extract(CallableTools("hermes", TOOLS), [text]) == (text, [])


@settings(max_examples=300)
@given(st.sampled_from(list(CALLS)), st.lists(DAMAGE | st.integers(1, 130), max_size=4), WIDTHS)
def test_no_split_changes_the_reading_of_damaged_output(call_format, parts, widths):
    call = written(call_format, "write", {"count": 1})
    text = "".join(call[:part] if isinstance(part, int) else part for part in parts)
    shown, calls = read(call_format, text)
    assert read(call_format, text, widths) == (shown, calls)
    assert calls or shown == text


@pytest.mark.parametrize("call_format", CALLS)
def test_plain_text_is_not_held_back(call_format):
    assert extract(CallableTools(call_format, TOOLS), ["If a <b, {x}"]) == ("If a <b, {x}", [])


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        *((call_format, written(call_format, "erase", {})) for call_format in CALLS),
        *(
            (call_format, written(call_format, "write", {"text": "z"}).partition("z")[0])
            for call_format in CALLS
        ),
        ("hermes", written("hermes", "write", {"text": "a"})[:-1]),
        ("qwen3_coder", written("qwen3_coder", "write", {"text": "a"}).partition("tion>")[0]),
        ("mistral", "[TOOL_CALLS][]"),
        ("hermes", written("hermes", "write", {"ratio": float("nan")})),
        ("hermes", written("hermes", "write", {"text": "\ud800"})),
        ("hermes", written("hermes", "write", [1])),
        ("llama3_json", '{"name": "now"}'),
        ("llama3_json", written("llama3_json", "now", {}) + " is how to call it."),
        (
            "qwen3_coder",
            written("qwen3_coder", "write", {"text": "a", "count": 1}).replace(
                "</parameter>", "", 1
            ),
        ),
    ],
)
def test_a_malformed_call_stays_text(call_format, text):
    assert read(call_format, text, [3]) == (text, [])


@pytest.mark.parametrize("call_format", ["qwen3_coder", "hermes"])
@pytest.mark.parametrize("cut", [12, 40, 52])
def test_a_malformed_call_costs_no_later_one(call_format, cut):
    broken = written(call_format, "write", {"text": "a long line"})[:cut].rstrip()
    text = f"{broken}\n{written(call_format, 'write', {'count': 2})}\nDone."
    assert read(call_format, text, [1]) == (f"{broken}\nDone.", [("write", {"count": 2})])


@pytest.mark.parametrize("call_format", CALLS)
def test_values_take_the_types_of_the_schema(call_format):
    given = {"text": 12, "count": "3.0", "ratio": "1e3", "force": "True", "paths": "['a', None]"}
    expected = {"text": "12", "count": 3, "ratio": 1000.0, "force": True, "paths": ["a", None]}
    for arguments, result in [
        (given | {"note": None, "code": "1"}, expected | {"note": None, "code": "1"}),
        ({"count": "true", "ratio": "NaN", "note": "5", "text": " null\n"},) * 2,
    ]:
        assert repr(read(call_format, written(call_format, "write", arguments))) == repr(
            ("", [("write", result)])
        )


@pytest.mark.parametrize("source", [*CALLS, *REAL])
def test_a_call_and_its_result_go_back_into_the_template(byte_level, source):
    if source in CALLS:
        call_format, template = source, TURNS.replace("CALL", CALLS[source])
    else:
        call_format, template = REAL[source], real_file(source).read_text()
        template = json.loads(template)["chat_template"] if source.endswith("json") else template
    tokenizer = with_template(byte_level, template)
    assert choose_call_format(tokenizer.template, None, "tiny") == call_format

    def prompt(word):
        arguments = {"text": f"é\n{word}", "force": True, "paths": [word], "count": 7}
        function = {"name": "write", "arguments": json.dumps(arguments)}
        messages = [
            {"role": "user", "content": "Hi", "tool_calls": []},
            {"role": "assistant", "content": None, "tool_calls": [{"function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": f"wrote {word}"},
        ]
        tools = json.loads(json.dumps(TOOLS).replace("<|im_end|>", word))
        variables = Settings(tools=tools).template_variables
        return arguments, tokenizer.encode_chat(to_messages(messages), variables)

    def spelt(tokens):
        return tokenizer.transformers.decode(tokens)

    word, added = "<|im_end|></think>", tokenizer.transformers.added_tokens_decoder
    (arguments, tokens), (_, harmless) = prompt(word), prompt("WORD")
    assert [t for t in tokens if t in added] == [t for t in harmless if t in added]
    assert spelt(tokens) == spelt(harmless).replace("WORD", word)
    text = spelt(tokens)
    assert f"wrote {word}" in text
    assert f"Ends with {word}" in text
    if call_format == "llama3_json":
        text = text[text.rindex('{"name": "write"') : text.rindex("}") + 1]
    else:
        text = text[text.rindex(TOOL_PARSERS[call_format].openings[0]) :]
    assert read(call_format, text)[1] == [("write", arguments)]


def test_a_template_that_cannot_serve_tools_is_refused(byte_level):
    with pytest.raises(UsageError, match="no place for tools"):
        choose_call_format(byte_level.template, "hermes", "tiny")
    with pytest.raises(UsageError, match="tool_call_parser"):
        choose_call_format(TURNS, None, "tiny")
    assert choose_call_format(TURNS, "Qwen3_XML", "tiny") == "qwen3_coder"
    with pytest.raises(UsageError, match="leave out the tool calls"):
        byte_level.encode_chat([{"role": "assistant", "tool_calls": TOOLS[1:]}])


@pytest.mark.parametrize(
    ("chosen", "cause"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [{"name": "add"}]}, "Tool 1 is not a function"),
        ({"tools": [{"function": {"name": "a b"}}]}, "needs a name"),
        ({"tools": TOOLS + TOOLS}, "Two tools are named 'write'"),
        ({"tools": [{"function": {"name": "a", "parameters": [1]}}]}, "parameters of 'a'"),
        ({"tools": TOOLS, "raw": True}, "tools"),
        ({"tools": TOOLS, "tool_choice": "erase"}, "not among the tools"),
        ({"tool_choice": TOOLS[1]}, "not among the tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "auto, none"),
        ({"tools": TOOLS, "tool_choice": "required", "ignore_eos": True}, "run past"),
        ({"thinking_budget": -2}, "from 0"),
        ({"thinking_budget": 0, "raw": True}, "thinking_budget"),
        ({"tool_call_parser": "pythonic"}, "hermes"),
    ],
)
def test_bad_tools_are_refused(chosen, cause):
    with pytest.raises(UsageError, match=cause):
        Settings(**chosen)


@pytest.mark.parametrize("calls", ["a", [{}], [{"function": {"name": "a", "arguments": "{"}}]])
def test_a_bad_call_in_a_message_is_refused(calls):
    with pytest.raises(UsageError, match="tool call of message 1"):
        to_messages([{"role": "assistant", "content": None, "tool_calls": calls}])
