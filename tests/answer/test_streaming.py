"""Pieces of text add up to one whole decode, and stop strings cut them at one place."""

from hypothesis import example, given
from hypothesis import strategies as st

from tests.answer.reading import answer_for
from tests.tiny_configs import VOCAB_SIZE
from xrun.answer.detokenizer import Detokenizer, StopStrings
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
    watcher, text = StopStrings(stops), ""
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
