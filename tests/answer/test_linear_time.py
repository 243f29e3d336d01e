"""Parsing a reply takes work in proportion to its length, since it runs on the engine's thread."""

import sys
import tracemalloc

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

from tests.answer.conftest import TAGS, load
from tests.answer.test_calls import TOOLS
from tests.support.tiny import write_tokenizer
from xrun.answer.answer import Answer, Prepared
from xrun.answer.calls import CallableTools
from xrun.answer.channels import find_channels
from xrun.answer.reasoning import find_tags
from xrun.answer.tool_parsers import TOOL_PARSERS, write_calls
from xrun.answer.tool_parsers.arguments import text_options
from xrun.engine.request import Request, Update

MARKS = ("<|start|>", "<|end|>", "<|channel|>", "<|message|>")
LINE = "x = [1, 2]\n"


def around(call_format, arguments, unit):
    """A call, cut open where its arguments say `@`."""
    head, _, tail = write_calls(call_format, [{"name": "write", "arguments": arguments}]).partition(
        "@"
    )
    return call_format, head, unit, tail


# The format of calls, and a reply: its start, a part that repeats, and its end.
REPLIES = {
    **{
        f"a long {call_format} call": around(call_format, {"text": "@"}, LINE)
        for call_format in TOOL_PARSERS
    },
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


def answer_for(tokenizer, call_format=None, stops=()):
    tags = find_channels(tokenizer) if call_format == "harmony" else find_tags(tokenizer, [], 0)
    how = {"tags": tags, "stops": stops, "calls": call_format and CallableTools(call_format, TOOLS)}
    return Answer(Prepared(request=Request(prompt=(1,)), tokenizer=tokenizer, **how), id)


def work(answer, tokens, finish=None):
    """The calls made, and the bytes allocated, which show a copy or a new parse of held text."""
    calls = allocated = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    try:
        for number, token in enumerate(tokens, 1):
            update = Update(0, (token,), finish=finish if number == len(tokens) else None)
            tracemalloc.reset_peak()
            before, _ = tracemalloc.get_traced_memory()
            sys.setprofile(count)
            answer.take(update)
            sys.setprofile(None)
            allocated += tracemalloc.get_traced_memory()[1] - before
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return np.array([calls, allocated])


def work_after(answer, before, unit, length):
    """The least work for some more of the unit, since a list that grows is moved now and then."""
    answer.take(Update(0, (*before, *unit * (length // len(unit) + 1))))
    return np.min([work(answer, unit * (20 // len(unit) + 1)) for _ in range(3)], axis=0)


# These formats share their JSON parser with hermes.
SLOW = {
    f"a long {call_format} call"
    for call_format in ("llama3_json", "mistral", "mistral_args", "granite")
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.full if x in SLOW else ()) for x in REPLIES]
)
def test_a_reply_ten_times_as_long_costs_ten_times_as_much(marked, name):
    call_format, head, unit, tail = REPLIES[name]
    head, unit, tail = map(marked.encode, (head, unit, f"{tail}<|im_end|>"))
    costs = []
    for length in (500, 5000):
        answer = answer_for(marked, call_format)
        costs.append((work_after(answer, head, unit, length), work(answer, tail, "stop")))
        assert answer.completion.usage.completion_tokens > length
    (step, end), (later_step, later_end) = costs
    assert (later_step < 1.3 * step).all()
    assert (later_end < 13 * end).all()


def test_invalid_bytes(tokenizer):
    byte = [tokenizer.token_id("<0xFF>") or tokenizer.token_id("ÿ")]
    early, late = (work_after(answer_for(tokenizer), [], byte, n) for n in (500, 5000))
    assert (late < 1.3 * early).all()


def test_a_token_costs_the_same_with_more_and_longer_stop_strings(marked):
    def near_misses(count, length):
        stops = ["x" * length + str(number) for number in range(count)]
        return work_after(answer_for(marked, stops=stops), [], marked.encode("x"), 6000)

    assert (near_misses(64, 5000) < 1.3 * near_misses(1, 8)).all()


def test_a_reference_is_followed_once():
    followed = []

    class Definitions(dict):
        def __getitem__(self, name):
            followed.append(name)
            return super().__getitem__(name)

    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(12)}
    root = {"$defs": Definitions(chain, d12={"enum": ["a", "b"]})}
    assert text_options({"$ref": "#/$defs/d0"}, root) == ["a", "b"]
    assert len(followed) == 13
