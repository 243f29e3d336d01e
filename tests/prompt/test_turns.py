"""Agents' histories reach gpt-oss and Gemma 4 in the form that those models write."""

import json
import shutil

import pytest

from tests.answer.replies import HARMONY, speaking
from tests.prompt.templates import turns
from tests.prompt.test_histories import CODERS, PART, TOOLS, history, prompt
from tests.prompt.test_template import HI, calling, result, spelt
from tests.prompt.test_tool_schemas import GEMMAS, GPT_OSS
from tests.support.real_files import real_file
from tests.support.tiny import write_tokenizer
from xrun.prompt.tokenizer import Tokenizer

ANSWER = {"role": "assistant", "content": "So.", "reasoning": "Hm."}
SYSTEM = {"role": "system", "content": "So far."}
# As Gemma 4's first template, it prints any role, and has a place for results beside calls.
RESPONSES = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}"
    '{path:<|"|>{{ c.function.arguments.values() | join }}<|"|>}<tool_call|>{% endfor %}'
    "{% for r in m.tool_responses %}<|tool_response>response:{{ r.name }}"
    '{value:<|"|>{{ r.response }}<|"|>}<tool_response|>{% endfor %}'
    "{{ m.content }}{{ '<turn|>\\n' if m.content or not m.tool_responses }}{% endfor %}"
    "{{ '<|turn>model\\n' if add_generation_prompt and not messages[-1].tool_responses }}"
)
WHOLE = HARMONY.replace(" {{ tool.function.name }}", "{{ tool | tojson }}")
PAST = "<|channel|>final<|message|>{{ m.content }}"


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    """A tokenizer with a family's control tokens, and a template or the name of a real one."""
    write_tokenizer(source := tmp_path_factory.mktemp("source"))

    def make(kind, template):
        text = real_file(template).read_text() if template.endswith(".jinja") else template
        shutil.rmtree(folder := tmp_path_factory.mktemp("spoken"))
        return Tokenizer(speaking(source, folder, kind, text), kind)

    return make


def gemma_step(*paths):
    calls = (f'<|tool_call>call:read{{path:<|"|>{x}<|"|>}}<tool_call|>' for x in paths)
    results = (f'response:read{{value:<|"|>text of {x}<|"|>}}<tool_response|>' for x in paths)
    return "".join(calls) + "".join(f"<|tool_response>{each}" for each in results)


@pytest.mark.parametrize("template", [RESPONSES, *GEMMAS], ids=["small", "launch", "later"])
def test_gemmas_text_calls_and_results_stay_in_one_turn(spoken, template):
    messages = [HI, calling("a", "b", content="First."), result("b"), result("a")]
    messages += [calling("c"), result("c"), {"role": "assistant", "content": "So."}]
    messages += [HI, calling("d"), HI, result("d"), calling("e", content="Last."), result("e")]
    text = spelt(spoken("gemma4", template), messages, enable_thinking=True)
    asked = "<|turn>user\nHi<turn|>\n<|turn>model\n"
    assert text[text.index(asked) :] == (
        f"{asked}First.{gemma_step('a', 'b')}{gemma_step('c')}So.<turn|>\n"
        f"{asked}{gemma_step('d')}<turn|>\n{asked}Last.{gemma_step('e')}"
    )


def test_gemmas_thought_comes_before_the_text_beside_its_call(spoken):
    messages = [HI, calling("a", content="First.", reasoning="Hm."), result("a")]
    text = spelt(spoken("gemma4", GEMMAS[1]), messages)
    assert text.endswith(f"model\n<|channel>thought\nHm.\n<channel|>First.{gemma_step('a')}")


@pytest.mark.parametrize(
    ("kind", "template"), [("harmony", GPT_OSS), *(("gemma4", each) for each in GEMMAS)]
)
def test_every_part_reaches_these_prompts_once(spoken, kind, template):
    tokenizer = spoken(kind, template)
    for seed in range(12):
        messages, _ = history(seed)
        tokens, told = prompt(tokenizer, messages, tools=TOOLS)
        given, shown = (
            sorted(part for part in PART.findall(text) if "thought" not in part)
            for text in (json.dumps(messages), tokenizer.spell(tokens))
        )
        assert shown == given, seed
        assert all("past reasoning" in each and "launch" in template for each in told)


@pytest.mark.parametrize(
    "past",
    [
        "<|channel|>{{ 'analysis' if 'thinking' in m else 'final' }}<|message|>{{ m.content }}",
        "<|channel|>{{ 'analysis' if m.reasoning else 'final' }}<|message|>{{ m.content }}",
        "<|channel|>final<|message|>{{ m.thinking or m.content }}",
        "<|message|>{{ m.content }}",
    ],
)
def test_a_past_answer_is_final_and_a_calls_reasoning_stays(spoken, past):
    messages = [HI, ANSWER, HI, calling("a", reasoning="Look."), result("a")]
    text = spelt(spoken("harmony", WHOLE.replace(PAST, past)), messages)
    assert "<|start|>assistant<|channel|>final<|message|>So.<|end|>" in text
    assert "analysis<|message|>Look.<|end|>" in text


def test_answers_that_are_always_shown_as_reasoning_are_reported(spoken):
    tokenizer = spoken("harmony", WHOLE.replace("final", "analysis"))
    assert "shows past answers as reasoning" in prompt(tokenizer, [HI, ANSWER, HI])[1][0]


@pytest.mark.parametrize("template", [WHOLE, GPT_OSS], ids=["small", "published"])
@pytest.mark.parametrize("later", [[], [ANSWER, HI]])
def test_harmonys_text_before_a_call_is_commentary(spoken, template, later):
    messages = [HI, calling("a", content="First."), result("a"), *later]
    assert (
        "Hi<|end|><|start|>assistant<|channel|>commentary<|message|>First.<|end|>"
        "<|start|>assistant to=functions.read"
    ) in spelt(spoken("harmony", template), messages)


def test_the_end_of_a_message_never_ends_harmonys_turn(spoken):
    tokenizer = spoken("harmony", WHOLE.replace("<|return|>", "<|end|>"))
    stops = tokenizer.stop_ids({"eos_token_id": [tokenizer.token_id("<|end|>")]}, {})
    assert tokenizer.token_id("<|end|>") not in stops
    assert {tokenizer.token_id("<|return|>"), tokenizer.token_id("<|call|>")} <= stops


@pytest.mark.parametrize(
    "name",
    [
        *("needs a user", "results follow calls", *GEMMAS, GPT_OSS),
        *(f"{x}/chat_template.jinja" for x in ("qwen3.5-4b", "llama-3.1-8b-instruct")),
    ],
)
@pytest.mark.parametrize("rest", [[], [result("a")], [calling("a"), result("a")]])
def test_a_history_is_shown_after_its_beginning_was_summarised(named, name, rest):
    text = spelt(named(name), [SYSTEM, *rest], tools=TOOLS)
    assert "So far." in text
    assert ("text of a" in text) == bool(rest)


def test_names_that_tell_speakers_apart_are_shown_or_reported(named, templated):
    ann, bob = HI | {"name": "Ann"}, HI | {"name": "Bob"}
    assert prompt(named("none"), [ann, ann])[1] == []
    assert "leaves out the speakers' names" in prompt(named("none"), [ann, bob])[1][0]
    assert "BobHi" in spelt(templated(turns("{{ m.name }}{{ m.content }}")), [ann, bob])


def with_arguments(**arguments):
    call = {"id": "a", "function": {"name": "read", "arguments": arguments}}
    return [HI, {"role": "assistant", "tool_calls": [call]}, result("a")]


def test_gemmas_null_is_jsons(spoken):
    plain = RESPONSES.replace('<|"|>{{ c.function.arguments.values() | join }}<|"|>', "{{ none }}")
    assert "{path:null}" in spelt(spoken("gemma4", plain), with_arguments(path=None))
    text = spelt(spoken("gemma4", GEMMAS[0]), with_arguments(a=None, b=[None], c="[None]"))
    assert '{a:null,b:[null],c:<|"|>[None]<|"|>}' in text


@pytest.mark.parametrize("name", ["small", *CODERS])
def test_a_list_in_a_past_call_is_json(named, templated, name):
    small = turns(
        "{{ m.content }}{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}"
        "{% endfor %}{% endfor %}"
    )
    tokenizer = templated(small) if name == "small" else named(name)
    text = spelt(tokenizer, with_arguments(edits=[{"all": True}]))
    assert '<parameter=edits>\n[{"all": true}]' in text
