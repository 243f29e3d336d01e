"""Reasoning is told from the answer by token id, however the tokens arrive."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.answer.parsing import answer_for
from xrun.answer.reasoning import find_tags
from xrun.engine.request import Update

OPEN, PLAIN, CLOSED = "assistant\n<think>\n", "assistant\n", "assistant\n<think>\n\n</think>\n\n"


def answer_to(tokenizer, turn, parts, stops=(), width=1, history="user\nHi\n"):
    """Each part is encoded alone, so a tag cut in two is text."""
    tokens = [token for part in parts for token in tokenizer.encode(part)]
    before = tokenizer.encode(history)
    tags = find_tags(tokenizer, before + tokenizer.encode(turn), len(before))
    answer = answer_for(tokenizer, stops=stops, tags=tags)
    for start in range(0, len(tokens), width):
        finish = "length" if start + width >= len(tokens) else None
        run = tuple(tokens[start : start + width])
        if not answer.completion:
            answer.take(Update(request_id=0, tokens=run, finish=finish))
    return answer.completion


@pytest.mark.parametrize("width", [1, 3, 100])
@pytest.mark.parametrize(
    ("turn", "parts", "reasoning", "text"),
    [
        (OPEN, ["Air.\n\nLight ☃\n</think>\n\n  Blue.\n"], "Air.\n\nLight ☃", "  Blue.\n"),
        (PLAIN, ["<think>\nAir.\n</think>\n\nBlue."], "Air.", "Blue."),
        (PLAIN, ["\n <think>Air.</think>Blue."], "Air.", "Blue."),
        (PLAIN, ["<think>\n\n</think>\n\nBlue."], "", "Blue."),
        (OPEN, ["Write </", "think>.</think>Blue."], "Write </think>.", "Blue."),
        (PLAIN, ["<", "think>Blue."], None, "<think>Blue."),
        (PLAIN, ["\nUse <think> or </think>."], None, "\nUse <think> or </think>."),
        (OPEN, ["Air.</think><think>Light</think>Blue."], "Air.\n\nLight", "Blue."),
        (OPEN, ["<think>\nAir.</think>Blue."], "Air.", "Blue."),
        (PLAIN, ["Sure. <think>Air ☃</think>Blue."], "Air ☃", "Sure. Blue."),
        (PLAIN, ["Sure. <think>**Air**</think>Blue."], "**Air**", "Sure. Blue."),
        (PLAIN, ["Well, <think>你好</think>blue."], "你好", "Well, blue."),
        (CLOSED, ["Sure.\n<think>\nAir.\n</think>\n\nBlue."], "Air.", "Sure.\nBlue."),
        (OPEN, ["Air.</think>So.<think>\nLight\n</think>\nBlue."], "Air.\n\nLight", "So.\nBlue."),
        (PLAIN, ["Sure.<think></think> Blue."], "", "Sure. Blue."),
        (PLAIN, ["Sure. <think>\nAir and"], "Air and", "Sure. "),
        (PLAIN, ["Write `<think>x</think>`."], None, "Write `<think>x</think>`."),
        (PLAIN, ["```\n<think>\nx\n</think>\n```"], None, "```\n<think>\nx\n</think>\n```"),
        (PLAIN, ["As <think>...</think> does."], None, "As <think>...</think> does."),
        (PLAIN, ["Put <think>steps</think> first."], None, "Put <think>steps</think> first."),
        (PLAIN, ['find(r"<think>(.*)</think>")'], None, 'find(r"<think>(.*)</think>")'),
        (PLAIN, ['Say "Hi." <think>Air</think>Blue.'], "Air", 'Say "Hi." Blue.'),
        (PLAIN, ['It is 13".\n<think>Air</think>Blue.'], "Air", 'It is 13".\nBlue.'),
        (PLAIN, ["It is <think>\nAir\n</think>blue."], "Air", "It is blue."),
        (PLAIN, ["It ends in <think>"], None, "It ends in <think>"),
        (CLOSED, ["Blue."], None, "Blue."),
        (PLAIN, ["\n "], None, "\n "),
        (OPEN, ["Air and"], "Air and", ""),
        (OPEN, ["Air.\n</think>\n\n"], "Air.", ""),
    ],
)
def test_the_split(byte_level, turn, parts, reasoning, text, width):
    completion = answer_to(byte_level, turn, parts, width=width)
    assert (completion.reasoning, completion.text) == (reasoning, text)
    assert completion.unanswered == (not text)


@given(st.text("ab \n你🙂", max_size=12), st.text("ab \n你🙂", max_size=12))
def test_only_the_line_breaks_around_the_tags_are_lost(byte_level, reasoning, text):
    completion = answer_to(byte_level, OPEN, [reasoning, "</think>", text])
    assert (completion.reasoning, completion.text) == (reasoning.strip("\n"), text.lstrip("\n"))


def test_a_stray_tag_in_an_earlier_answer_opens_nothing(byte_level):
    completion = answer_to(byte_level, PLAIN, ["Blue."], history="Use <think>.\nuser\nHi\n")
    assert (completion.reasoning, completion.text) == (None, "Blue.")


def test_a_template_that_always_opens_the_turn_is_understood(byte_level):
    assert answer_to(byte_level, "", ["Air."], history=OPEN).reasoning == "Air."


def test_stop_strings_watch_only_the_answer(byte_level):
    output = ["the sky\nis\n</think>\n\nBlue is the sky\nMore"]
    completion = answer_to(byte_level, OPEN, output, ["\n", "sky", "isBlue"])
    assert (completion.reasoning, completion.text) == ("the sky\nis", "Blue is the ")
    assert not answer_to(byte_level, OPEN, output, ["Blue"]).unanswered


def test_a_stop_string_in_leading_white_space_ends_the_answer_at_once(byte_level):
    completion = answer_to(byte_level, PLAIN, [" ", "\n", "Blue"], ["\n"])
    assert (completion.text, len(completion.token_ids)) == (" ", 2)


def test_a_late_tag_that_is_never_closed_was_text(byte_level):
    answer = answer_for(byte_level, tags=find_tags(byte_level, [], 0))
    answer.take(
        Update(0, tuple(byte_level.encode("It is <think>\nas said.<|im_end|>")), finish="stop")
    )
    assert (answer.reasoning, answer.text) == (None, "It is <think>\nas said.")


@pytest.mark.parametrize(
    ("stop", "reasoning", "text"),
    [("</think>", "Air.", ""), ("<think>", "Air.", "So. "), (" Bl", "Air.\n\n Blur", "So.")],
)
def test_stop_strings_at_the_tags_and_across_reasoning(byte_level, stop, reasoning, text):
    done = answer_to(byte_level, OPEN, ["Air.</think>So. <think>\n Blur</think>Blue."], [stop])
    assert (done.reasoning, done.text, done.stop_string) == (reasoning, text, stop)
