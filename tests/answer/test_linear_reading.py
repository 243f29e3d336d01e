"""Reading a reply takes work in proportion to its length, since it runs on the engine's thread."""

import sys
import tracemalloc

import pytest
from tokenizers import AddedToken, Tokenizer

from tests.answer.conftest import TAGS, load
from tests.answer.test_tools import TOOLS
from tests.tiny import write_tokenizer
from xrun.answer.answer import Answer, Prepared
from xrun.answer.calls import CallReader
from xrun.answer.channels import find_channels
from xrun.answer.reasoning import find_tags
from xrun.answer.tools import FORMS, write_calls
from xrun.engine.request import Request, Update

MARKS = ("<|start|>", "<|end|>", "<|channel|>", "<|message|>")
LINE = "x = [1, 2]\n"


def around(form, arguments, unit):
    """A call, cut open where its arguments say `@`."""
    head, _, tail = write_calls(form, [{"name": "write", "arguments": arguments}]).partition("@")
    return form, head, unit, tail


# The form of calls, and a reply: its start, a part that repeats, and its end.
REPLIES = {
    **{f"a long {form} call": around(form, {"text": "@"}, LINE) for form in FORMS},
    "a long list": ("gemma4", "<|tool_call>call:write{paths:[", "1,", "1]}<tool_call|>"),
    "many calls": ("hermes", "", '<tool_call>{"name": "now"}</tool_call>', ""),
    "many calls in reasoning": ("hermes", "<think>", '<tool_call>{"name": "now"}</tool_call>', "."),
    "unclosed calls": ("qwen3_coder", "", "<function=write><parameter=text>", ""),
    "short ends": (
        "qwen3_coder",
        "",
        "<function=now><parameter=a></function></tool_call><tool_call>",
        "",
    ),
    "closing tags in a value": around("qwen3_coder", {"text": "@"}, "</parameter></function>."),
    "partial tags": ("hermes", "", "<tool_cal", ""),
    "spaces": ("hermes", "So", " ", "."),
    "spaces before any text": ("hermes", "", " ", "."),
    "spaces in a call": ("hermes", '<tool_call>{"name": "now"}', " ", "</tool_call>"),
    "long reasoning": ("hermes", "<think>", LINE, "</think>So."),
    "late reasoning": ("hermes", "So. <think>", LINE, "</think>So."),
    "line breaks in reasoning": (None, "<think>So", "\n", ".</think>"),
    "headers without end": ("harmony", "<|channel|>", "x" * 150 + "<|end|><|channel|>", ""),
    "spaces for a header": ("harmony", " " * 260, " ", ""),
}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    def write(folder):
        write_tokenizer(folder)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens([AddedToken(x, normalized=False) for x in (*TAGS[2:], *MARKS)])
        tokenizer.save(str(folder / "tokenizer.json"))

    return load(tmp_path_factory, write)


def answer_for(tokenizer, form=None, stops=()):
    tags = find_channels(tokenizer) if form == "harmony" else find_tags(tokenizer, [], 0)
    how = {"tags": tags, "stops": stops, "calls": form and CallReader(form, TOOLS)}
    return Answer(Prepared(request=Request(prompt=(1,)), tokenizer=tokenizer, **how), id)


def tokens_of(tokenizer, reply, length):
    _, head, unit, tail = reply
    repeats = length // len(tokenizer.encode(unit))
    return tokenizer.encode(f"{head}{unit * repeats}{tail}<|im_end|>")


def work(answer, tokens):
    """For each token: the calls made, and the bytes allocated, which show a copy or a new parse."""
    calls = allocated = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    try:
        for number, token in enumerate(tokens, 1):
            update = Update(0, (token,), finish="stop" if number == len(tokens) else None)
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            sys.setprofile(count)
            answer.take(update)
            sys.setprofile(None)
            allocated += tracemalloc.get_traced_memory()[1] - before
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    assert answer.completion.usage.completion_tokens == len(tokens)
    return calls / len(tokens), allocated / len(tokens)


def assert_level(short, long):
    assert long[0] < 1.3 * short[0]
    assert long[1] < 1.3 * short[1]


@pytest.mark.parametrize("name", REPLIES)
def test_a_token_costs_the_same_in_a_longer_reply(marked, name):
    form, *_ = reply = REPLIES[name]
    assert_level(
        *(work(answer_for(marked, form), tokens_of(marked, reply, n)) for n in (200, 1200))
    )


def test_invalid_bytes(tokenizer):
    byte = tokenizer.token_id("<0xFF>") or tokenizer.token_id("ÿ")
    assert_level(*(work(answer_for(tokenizer), [byte] * n) for n in (200, 1200)))


def test_a_token_costs_the_same_with_more_and_longer_stop_strings(marked):
    def near_misses(count, length):
        return ["x" * length + str(number) for number in range(count)]

    tokens = marked.encode(("x" * 600 + "y") * 2)
    few, many = near_misses(1, 8), near_misses(64, 500)
    assert_level(*(work(answer_for(marked, stops=stops), tokens) for stops in (few, many)))
