"""The exact prompts of rewritten histories, and what the user is told where nothing helps."""

import json
from unittest.mock import patch

import pytest

from tests.prompt.templates import NO_THINK, OPENING, QUIRKS, turns
from tests.prompt.test_histories import GRANITE, LLAMA, SMOLLM3, TOOLS, history, prompt
from xrun.errors import ModelError, UsageError, XrunWarning
from xrun.prompt import template
from xrun.prompt.messages import to_messages

HI = {"role": "user", "content": "Hi"}
WRITTEN = '<tool_call>\n{"name": "read", "arguments": {"path": "é"}}\n</tool_call>'


def calling(*paths, **more):
    calls = [
        {"id": path, "function": {"name": "read", "arguments": json.dumps({"path": path})}}
        for path in paths
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls, **more}


def result(path):
    return {"role": "tool", "tool_call_id": path, "content": f"text of {path}"}


def spelt(tokenizer, messages, **variables):
    tokens, told = prompt(tokenizer, messages, **variables)
    assert not told
    return tokenizer.transformers.decode(tokens)


def test_a_template_that_shows_everything_gets_the_history_as_it_is(named):
    tokenizer = named("none")
    call = {"type": "function", "function": {"name": "read", "arguments": {"path": "a"}}}
    answer = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
    system = {"role": "system", "content": "Be brief."}
    messages = [system, system, answer, HI, HI, answer | {"tool_calls": [call] * 2}, result("a")]
    messages += [system, HI]
    expected = tokenizer.transformers.apply_chat_template(
        messages, tools=TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert spelt(tokenizer, messages, tools=TOOLS) == expected


@pytest.mark.parametrize("name", ["content alone", pytest.param(SMOLLM3, marks=pytest.mark.full)])
@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_and_calls_go_in_the_content_as_the_model_wrote_them(named, name, key):
    messages = [HI, calling("é", **{key: "Hm."}), result("é")]
    before, _ = prompt(named(name), messages[:1], tools=TOOLS)
    output = f"<think>\nHm.\n</think>\n\n{WRITTEN}<|im_end|>"
    before += named(name).transformers.encode(output, add_special_tokens=False)
    assert prompt(named(name), messages, tools=TOOLS)[0][: len(before)] == before


@pytest.mark.full
def test_granites_past_call_is_as_the_real_model_writes_it(named):
    tokens, _ = prompt(named(GRANITE), [HI, calling("é"), result("é")], tools=TOOLS)
    output = (
        '<|end_of_role|><tool_call>[{"arguments": {"path": "é"}, "name": "read"}]<|end_of_text|>'
    )
    assert str(named(GRANITE).transformers.encode(output))[1:-1] in str(tokens)


@pytest.mark.parametrize(
    ("name", "head", "variables"),
    [
        ("content alone", [], {"enable_thinking": False}),
        pytest.param(
            SMOLLM3, [{"role": "system", "content": "/no_think"}], {}, marks=pytest.mark.full
        ),
    ],
)
def test_with_thinking_off_an_answer_keeps_the_templates_empty_thought(
    named, name, head, variables
):
    messages = [*head, HI, {"role": "assistant", "content": "So.", "reasoning": "Hm."}, HI]
    assert "assistant\n<think>\n\n</think>\nSo.<|im_end|>" in spelt(
        named(name), messages, **variables
    )


def test_reasoning_that_is_sent_twice_is_shown_once(named):
    answer = {"role": "assistant", "content": "<think>Hm.</think>So.", "reasoning": "Hm."}
    assert spelt(named("content alone"), [HI, answer, HI]).count("Hm.") == 1


def test_an_answer_that_only_starts_with_the_tag_keeps_its_reasoning(named):
    answer = {"role": "assistant", "content": "<think> is a tag.", "reasoning": "Hm."}
    assert "Hm.\n</think>\n\n<think> is a tag." in spelt(named("content alone"), [HI, answer, HI])


@pytest.mark.parametrize("content", [{}, {"content": None}])
def test_an_answer_without_content_loses_nothing_in_silence(named, content):
    answer = {"role": "assistant", "annotations": [], **content}
    assert "I cannot." in spelt(named("none"), [HI, answer | {"refusal": "I cannot."}, HI])
    with pytest.raises(UsageError, match="Message 2 has a function_call"):
        to_messages([HI, answer | {"function_call": {"name": "read", "arguments": "{}"}}])
    with pytest.warns(XrunWarning, match="reasoning that is not a string"):
        to_messages([HI, answer | {"reasoning": [{"text": "Hm."}]}])


def test_an_answer_under_a_misspelt_key_is_refused():
    with pytest.raises(UsageError, match="content of message 2 is not text"):
        to_messages([HI, {"role": "assistant", "text": "So."}])


def test_a_closing_tag_in_the_reasoning_stays_text(named):
    tokenizer = named("content alone")
    answer = {"role": "assistant", "content": "So.", "reasoning": "Is </think> a tag?"}
    assert prompt(tokenizer, [HI, answer, HI])[0].count(tokenizer.token_id("</think>")) == 1


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content.split('</think>')[-1] }}",
        "{{ m.reasoning_content if loop.last }}{{ m.content }}",
        "{{ m.reasoning_content if preserve_thinking }}{{ m.content }}",
    ],
)
def test_reasoning_that_is_dropped_on_purpose_needs_no_warning(templated, body):
    answer = {"role": "assistant", "content": "So.", "reasoning": "Hm."}
    assert "Hm." not in spelt(templated(turns(body) + NO_THINK), [HI, answer, HI])


@pytest.mark.parametrize("name", ["one call", LLAMA])
def test_each_call_gets_its_own_message_and_then_its_result(named, name):
    text = spelt(named(name), [HI, calling("aa", "bb"), result("bb"), result("aa")])
    places = [text.index(each) for each in ('"aa"', "text of aa", '"bb"', "text of bb")]
    assert places == sorted(places)


def test_short_ids_still_pair_calls_with_results(named):
    messages = [HI, calling("call_1", "abcDEF123"), result("abcDEF123"), result("call_1")]
    text = spelt(named("short ids"), messages)
    calls = json.loads(text[text.index("[") : text.rindex("]") + 1])
    assert calls[0]["id"].isalnum()
    assert f"text of call_1{calls[0]['id']}<" in text
    assert (calls[1]["id"], text.count("text of abcDEF123abcDEF123<")) == ("abcDEF123", 1)


def test_images_keep_their_place_when_messages_are_joined(templated):
    body = (
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '@' }}{% endfor %}{% endif %}"
    )
    tokenizer = templated(turns(body, refuse="m.role == 'system'"))
    shown = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
    tokens = tokenizer.encode_chat([{"role": "system", "content": "Be brief."}, shown])
    assert tokenizer.decode(tokens).startswith("user\nBe brief.\n\n@What?\n")


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (turns().replace("in messages", "in messages[-10:]"), "a message of the user"),
        (turns(only="m.role != 'assistant'"), "the text of an earlier answer"),
    ],
    ids=["a window", "a role"],
)
def test_a_loss_that_no_rewriting_mends_is_told(templated, source, lost):
    messages = [HI, {"role": "assistant", "content": "So."}] * 5 + [HI]
    (told,) = prompt(templated(source), messages)[1]
    assert f"leaves out {lost}" in told


def test_tools_that_are_not_shown_are_told(templated):
    tokenizer = templated("{# tools #}{{ messages[0].content }}")
    assert "leaves out the tools" in prompt(tokenizer, [HI], tools=TOOLS)[1][0]


def test_a_mention_of_calls_is_no_place_for_them(templated):
    source = "{# tools, tool_calls #}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer, messages = templated(source), to_messages([HI, calling("é"), result("é")])
    with pytest.raises(UsageError, match="leave out the tool calls"):
        tokenizer.encode_chat(messages)
    assert WRITTEN in tokenizer.decode(tokenizer.encode_chat(messages, parser="hermes"))


def test_named_templates_are_chosen_by_the_tools(templated):
    plain = "Plain{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer = templated({"default": plain, "tool_use": QUIRKS["none"], "rag": "{{ 1 / 0 }}"})
    messages = [HI, calling("é"), result("é")]
    assert spelt(tokenizer, messages) == f"PlainHi{WRITTEN}text of é"
    assert spelt(tokenizer, messages, tools=TOOLS) == spelt(
        templated(QUIRKS["none"]), messages, tools=TOOLS
    )
    assert spelt(templated({"chat": plain}), [HI]) == "PlainHi"
    with pytest.raises(ModelError, match="a, b, and no default"):
        spelt(templated({"a": plain, "b": plain}), [HI])


STRICT = (
    "{% set effort = reasoning_effort | default('xhigh') %}"
    "{{ effort if effort in ('low', 'medium', 'xhigh') else raise_exception('Bad effort') }}"
)
LENIENT = "{{ reasoning_effort if reasoning_effort in ('low', 'high') else 'medium' }}"


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (STRICT, "low low low medium xhigh xhigh xhigh"),
        (LENIENT, "low low low medium high high high"),
        (f"{{% if enable_thinking is false %}}off{{% else %}}{STRICT}{{% endif %}}", "off low"),
    ],
)
def test_an_unknown_effort_becomes_the_nearest(templated, source, levels):
    tokenizer = templated(source + "{{ messages[0].content }}")
    asked = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    for effort, level in zip(asked, levels.split(), strict=False):
        assert spelt(tokenizer, [HI], reasoning_effort=effort) == f"{level}Hi"


def test_qwens_efforts(named):
    tokenizer = named("qwen3.8-27b/chat_template.jinja")
    for effort, same in [
        ("high", {"reasoning_effort": "xhigh"}),
        ("max", {"reasoning_effort": "xhigh"}),
        ("medium", {"reasoning_effort": "medium"}),
        ("minimal", {"reasoning_effort": "low"}),
        ("none", {"enable_thinking": False}),
    ]:
        assert spelt(tokenizer, [HI], reasoning_effort=effort) == (
            tokenizer.transformers.apply_chat_template(
                [HI], add_generation_prompt=True, tokenize=False, **same
            )
        )


def test_a_variable_that_is_only_mentioned_is_not_read(templated):
    for variable, source in (("enable_thinking", NO_THINK), ("reasoning_effort", LENIENT)):
        assert templated(OPENING + source).template_reads(variable)
        assert not templated(f"{OPENING}{{# {variable} #}}").template_reads(variable)


def test_a_long_history_is_rendered_twice_and_no_more(named):
    tokenizer = named("content alone")
    messages = [each for seed in range(100) for each in history(seed)[0]]
    prompt(tokenizer, messages, tools=TOOLS)
    other = [{"type": "function", "function": {"name": "write"}}]
    with patch.object(template, "render", side_effect=template.render) as render:
        prompt(tokenizer, messages, tools=other)
    assert render.call_count <= 3
    assert sum(len(call.args[1]) for call in render.call_args_list) < 2 * len(messages) + 10


def test_off_and_none_are_one_effort(templated):
    said = "{{ messages[0].content }}"
    with_off = templated(STRICT.replace("'low'", "'off', 'low'") + said)
    for variables in ({"reasoning_effort": "none"}, {"reasoning_effort": "off"}):
        assert spelt(with_off, [HI], **variables) == "offHi"
        assert spelt(templated(STRICT + said), [HI], **variables) == "lowHi"
    assert spelt(with_off, [HI], enable_thinking=False) == "offHi"
    assert with_off.template_reads("enable_thinking")


def test_an_empty_answer_goes_where_the_template_refuses_it(templated):
    tokenizer = templated(turns(refuse="m.role == 'assistant' and not (m.content or m.tool_calls)"))
    empty = {"role": "assistant", "content": ""}
    assert spelt(tokenizer, [HI, empty, HI]) == spelt(tokenizer, [HI, HI])
    assert "past reasoning" in prompt(tokenizer, [HI, empty | {"reasoning": "Hm."}, HI])[1][0]
