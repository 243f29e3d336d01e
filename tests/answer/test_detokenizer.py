"""Pieces of text add up to one whole decode, and stop strings cut them at one place."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.answer.parsing import answer_for
from tests.support.tiny_configs import VOCAB_SIZE
from xrun.answer.detokenizer import Detokenizer, StopChecker
from xrun.answer.events import Text
from xrun.engine.request import Update


def pieces_of(tokenizer, tokens):
    detokenizer = Detokenizer(tokenizer)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def plain(tokenizer, text):
    return tokenizer.transformers.encode(text, add_special_tokens=False)


def answer_to(tokenizer, tokens, finish, stops=(), width=1):
    answer = answer_for(tokenizer, stops=stops)
    for start in range(0, len(tokens), width):
        last = start + width >= len(tokens)
        run = tuple(tokens[start : start + width])
        answer.take(Update(request_id=0, tokens=run, finish=finish if last else None))
        if answer.completion:
            break
    assert "".join(x.text for x in answer.events if isinstance(x, Text)) == answer.completion.text
    return answer.completion


@given(st.lists(st.integers(0, VOCAB_SIZE - 1) | st.integers(255, 295), max_size=30))
def test_any_tokens_stream_as_one_whole_decode(tokenizer, tokens):
    whole = tokenizer.transformers.decode(tokens, skip_special_tokens=True)
    assert "".join(pieces_of(tokenizer, tokens)) == whole


@given(st.text("the sky\né你好🙂🜲\u0301", max_size=30))
def test_a_character_that_spans_tokens_arrives_whole(tokenizer, text):
    assert "".join(pieces_of(tokenizer, plain(tokenizer, text))) == text


def test_text_comes_out_as_soon_as_it_is_certain(byte_level):
    tokens = plain(byte_level, "a☃b")
    assert pieces_of(byte_level, tokens) == ["a", "", "", "☃", "b", ""]


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
@example(["abca"], ["abca", "bc"])
def test_the_cut_does_not_depend_on_where_pieces_end(pieces, stops):
    whole = expected = "".join(pieces)
    found = None
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            found = max(ending, key=len)
            expected = whole[: end - len(found)]
            break
    watcher, text = StopChecker(stops), ""
    for piece in pieces:
        if not watcher.found:
            text += watcher.push(piece)
    assert (text + watcher.flush(), watcher.found) == (expected, found)


def test_a_stop_string_may_span_tokens_and_bytes(tokenizer):
    tokens = plain(tokenizer, "the sky 🜲 the end and more")
    for width in (1, 3, 100):
        completion = answer_to(tokenizer, tokens, "length", ["y 🜲 t"], width)
        assert (completion.text, completion.finish_reason) == ("the sk", "stop")
        assert completion.token_ids == plain(tokenizer, "the sky 🜲 the")


def test_the_start_of_a_stop_string_is_given_back_at_the_end(tokenizer):
    completion = answer_to(tokenizer, plain(tokenizer, "the sky"), "context", ["sky blue"])
    assert (completion.text, completion.finish_reason) == ("the sky", "length")
    assert completion.context_exhausted


def test_a_stop_token_is_counted_but_never_printed(byte_level):
    tokens = plain(byte_level, "sky") + plain(byte_level, "!")
    completion = answer_to(byte_level, tokens, "stop")
    assert (completion.text, completion.token_ids) == ("sky", tokens)
    assert completion.usage.completion_tokens == len(tokens)


@given(st.lists(st.sampled_from([0x41, 0x80, 0x9F, 0xC3, 0xE4, 0xF0, 0xFF]), max_size=40))
def test_long_runs_of_invalid_bytes_decode_as_python_decodes_them(byte_level, data):
    spellings = {0x80: "Ģ", 0x9F: "Ł"}  # The others stand for themselves in such a vocabulary.
    tokens = [byte_level.token_id(spellings.get(byte, chr(byte))) for byte in data]
    assert "".join(pieces_of(byte_level, tokens)) == bytes(data).decode(errors="replace")


@pytest.mark.parametrize(
    ("stops", "text", "found"),
    [
        (["@"], "the sky\n", "@"),
        (["sky\n@"], "the ", "sky\n@"),
        (["@is"], "the sky\n", "@is"),
        (["y\n@i", "blue"], "the sk", "y\n@i"),
        (["@blue"], "the sky\nis ", "@blue"),
        (["@red"], "the sky\nis blue", None),
        (["@red", "\nis"], "the sky", "\nis"),  # A stop string still spans one that it omits.
        (["@red", "<", ">", "s>"], "the sky\nis blue", None),  # A part of its spelling is not it.
        (["blue$"], "the sky\nis ", "blue$"),
    ],
)
def test_a_stop_string_may_spell_a_control_token(tokenizer, stops, text, found):
    control, end = ("<s>", "</s>") if tokenizer.token_id("<s>") else ("<|im_start|>", "<|im_end|>")

    def spelt(stop):
        return stop and stop.replace("@", control).replace("$", end)

    def word(letters):  # without the space that SentencePiece puts first
        return [tokenizer.token_id(letter) for letter in letters]

    tokens = [*plain(tokenizer, "the sky\n"), tokenizer.token_id(control), *word("is")]
    tokens += [*plain(tokenizer, "a ")[-1:], tokenizer.token_id(control), *word("blue")]
    done = answer_to(tokenizer, [*tokens, tokenizer.token_id(end)], "stop", list(map(spelt, stops)))
    assert (done.text, done.stop_string) == (text, spelt(found))
