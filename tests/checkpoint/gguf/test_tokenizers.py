"""A tokenizer from a GGUF file's metadata equals the one that the file was made from."""

import io

import numpy as np
import pytest
import sentencepiece
import tokenizers
from huggingface_hub import snapshot_download

from tests.checkpoint.gguf.writer import vocabulary, write_gguf
from tests.support.tiny import CORPUS
from xrun.answer.vocabulary import Vocabulary
from xrun.models.families import open_model
from xrun.prompt.tokenizer import Tokenizer

MIXED = (
    CORPUS + "Привет, МИР! مرحبا بالعالم नमस्ते दुनिया こんにちは 안녕 สวัสดี 👩‍👩‍👧 cafe\u0301 ½ ٣٤\r\n"
    "IT'S they'll 3.14159 1234567 x=[1,2];\t\t  \n\n\n   end  "
)


def from_file(tiny, tmp_path, changes):
    path = write_gguf(tiny("llama"), tmp_path / "model.gguf", changes=changes)
    return Tokenizer(open_model(str(path)), "model")


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", "refact", marks=pytest.mark.full),
        pytest.param("HuggingFaceTB/SmolLM3-3B", "smaug-bpe", marks=pytest.mark.full),
    ],
)
def test_byte_level(tiny, tmp_path, model, rule):
    folder = snapshot_download(model, allow_patterns=["*.json", "*.jinja", "merges.txt"])
    # Not AutoTokenizer, which drops the step that splits off SmolLM2's digits.
    original = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    changes = vocabulary(folder, original.get_vocab_size() + 3) | {"tokenizer.ggml.pre": rule}
    end, token = min(original.get_added_tokens_decoder().items())
    found = from_file(tiny, tmp_path, changes | {"tokenizer.ggml.eos_token_id": end})
    text = MIXED + token.content
    assert (tokens := found.encode(text)) == original.encode(text).ids
    assert found.spell(tokens) == text


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model, and its metadata."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=450,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(original))
    changes = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [original.id_to_piece(x) for x in ids],
        "tokenizer.ggml.scores": [original.get_score(x) for x in ids],
        "tokenizer.ggml.token_type": [2, 3, 3, *(6 if original.is_byte(x) else 1 for x in ids[3:])],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0]['content'] }}",
    }
    return original, changes | {"tokenizer.ggml.merges": None}


def extended(changes, *more):
    """With more tokens, each given with its type."""
    for key, values in {
        "tokens": [token for token, _ in more],
        "token_type": [kind for _, kind in more],
        "scores": [-1e4] * len(more),
    }.items():
        if (key := f"tokenizer.ggml.{key}") in changes:
            changes = changes | {key: changes[key] + values}
    return changes


@pytest.fixture(params=["byte level", "sentencepiece"])
def small(request, tiny, pieces):
    if request.param == "sentencepiece":
        return pieces[1]
    size = tokenizers.Tokenizer.from_file(str(tiny("llama") / "tokenizer.json")).get_vocab_size()
    return vocabulary(tiny("llama"), size)


def test_sentencepiece_with_one_bos(tiny, tmp_path, pieces):
    original, changes = pieces
    found = from_file(tiny, tmp_path, changes)
    for text in (MIXED, "", " ", "  ", " the", "   the sky", "\nthe", "▁the"):
        assert found.encode(text) == original.encode(text, add_bos=True), text
        assert found.decode(found.encode(text)) == original.decode(original.encode(text))
    chat = found.encode_chat([{"role": "user", "content": "Hello"}])
    assert chat == original.encode("Hello", add_bos=True)
    # Mistral's templates write the space that its own tokenizer adds.
    assert found.encode("<s> Hello") == chat


def test_sentencepiece_without_its_own_space(tiny, tmp_path, pieces):
    original, changes = pieces
    found = from_file(tiny, tmp_path, changes | {"tokenizer.ggml.add_space_prefix": False})
    assert found.encode(" the sky") == original.encode("the sky", add_bos=True)


def test_marks_of_the_type_normal_are_tokens_all_the_same(tiny, tmp_path, small):
    kinds = {"<start_of_turn>": 3, "<end_of_turn>": 3, "<|user|>": 3, "[INST]": 3, "<thought>": 4}
    template = (
        "{% for m in messages %}<start_of_turn>{{ '<|' + m.role + '|>' }}[INST]{{ m.content }}"
        "<end_of_turn>{% endfor %}<thought>"
    )
    small = small | {"tokenizer.chat_template": template}
    marked = from_file(tiny, tmp_path, extended(small, *kinds.items(), ("<b>", 1)))
    found = from_file(tiny, tmp_path, extended(small, *((x, 1) for x in (*kinds, "<b>"))))
    chat = [{"role": "user", "content": "Is <b> or <end_of_turn> text?"}]
    assert (tokens := found.encode_chat(chat)) == marked.encode_chat(chat)
    assert [tokens.count(found.token_id(x)) for x in (*kinds, "<b>")] == [1, 1, 1, 1, 1, 0]
    assert found.decode(tokens) == marked.decode(tokens)
    assert found.stop_ids({}, {}) == marked.stop_ids({}, {})


def test_two_ids_of_one_spelling_both_decode(tiny, tmp_path, small):
    plain = from_file(tiny, tmp_path, small)
    tokens, text = small["tokenizer.ggml.tokens"], "the sky is blue"
    first, last = plain.encode(text, framed=False)[1], len(tokens)
    found = from_file(tiny, tmp_path, extended(small, (tokens[first], 1), (tokens[2], 1)))
    old, new = plain.encode(text), found.encode(text)
    assert new == [last if token == first else token for token in old]
    assert found.decode(old) == found.decode(new) == text
    assert found.encode(tokens[2], framed=False) == [2]  # the end token, and not its double
    token_bytes = Vocabulary(found, last + 2, frozenset([2])).token_bytes
    assert token_bytes(first) == token_bytes(last)


def test_a_grammar_allows_the_tokens_of_its_text(tiny, tmp_path, small):
    found = from_file(tiny, tmp_path, extended(small, ("e", 1)))
    grammar = Vocabulary(found, 600, frozenset([2]))
    matcher, tokens = grammar.matcher('start: "the sky is blue"'), []
    while (mask := np.frombuffer(matcher.state().mask or b"\0", np.uint8)).any():
        if (token := int(np.unpackbits(mask, bitorder="little").argmax())) == 2:
            break
        tokens.append(token)
        matcher.consume(token)
    assert found.decode(tokens) == "the sky is blue"


def test_suppressed_tokens_reach_the_generation_config_only_if_listed(tiny, tmp_path):
    def config(tokens):
        changes = {"tokenizer.ggml.suppress_tokens": tokens}
        path = write_gguf(tiny("llama"), tmp_path / "model.gguf", changes=changes)
        return open_model(str(path)).generation_config

    assert config(None).keys() == {"eos_token_id"}
    assert config([7, 300, -1, 10**6]) == config(None) | {"suppress_tokens": [7, 300]}
