"""A tokenizer from a GGUF file's metadata equals the one that the file was made from."""

import io

import pytest
import sentencepiece
import tokenizers
from huggingface_hub import snapshot_download

from tests.gguf_models.writer import vocabulary, write_gguf
from tests.tiny import CORPUS
from xrun.checkpoint import open_checkpoint
from xrun.prompt.tokenizer import Tokenizer

MIXED = (
    CORPUS + "Привет, МИР! مرحبا بالعالم नमस्ते दुनिया こんにちは 안녕 สวัสดี 👩‍👩‍👧 cafe\u0301 ½ ٣٤\r\n"
    "IT'S they'll 3.14159 1234567 x=[1,2];\t\t  \n\n\n   end  "
)


def from_file(tiny, tmp_path, changes):
    path = write_gguf(tiny("llama"), tmp_path / "model.gguf", changes=changes)
    return Tokenizer(open_checkpoint(str(path)), "model")


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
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


def test_sentencepiece_with_one_bos(tiny, tmp_path):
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
    found = from_file(tiny, tmp_path, changes)
    assert found.encode(MIXED) == original.encode(MIXED, add_bos=True)
    assert found.encode_chat([{"role": "user", "content": "Hello"}]).count(1) == 1
