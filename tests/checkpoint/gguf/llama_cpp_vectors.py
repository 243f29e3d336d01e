"""llama.cpp's own tokenizer vectors, for every vocabulary. `make test-tokenizers` runs these."""

import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer, pre_tokenizers

from xrun.checkpoint.gguf.header import parse_header
from xrun.checkpoint.gguf.metadata import Metadata
from xrun.errors import ModelError
from xrun.prompt.gguf_tokenizer import converted

MODELS = Path(os.environ["LLAMA_CPP"], "models")
NAMES = sorted(x.name.split(".")[0].removeprefix("ggml-vocab-") for x in MODELS.glob("*.gguf.inp"))
REFUSED = {"bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "mpt"}
SEPARATOR = "\n__ggml_vocab_test__\n"


def without_nfc(tokenizer):
    tokenizer.normalizer = None


def with_digits_split_first(tokenizer):
    digits = pre_tokenizers.Digits(individual_digits=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])


# Where xrun follows the model's own tokenizer: how many vectors differ, and what undoes the choice.
CHOICES = {"qwen35": (3, without_nfc), "refact": (1, with_digits_split_first)}


def tokenizer_of(name):
    data = (MODELS / f"ggml-vocab-{name}.gguf").read_bytes()
    values = parse_header(lambda start, length: data[start : start + length], len(data)).metadata
    return Tokenizer.from_str(converted(Metadata(name, values))[0])


def vectors(name):
    path = MODELS / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def differing(tokenizer, name):
    return [
        x for x, ids in vectors(name) if tokenizer.encode(x, add_special_tokens=False).ids != ids
    ]


def test_the_source_has_the_vocabularies():
    assert set(NAMES) >= {"llama-spm", "gemma-4", *CHOICES, *REFUSED}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in REFUSED])
def test_every_vector(name):
    tokenizer = tokenizer_of(name)
    count, undo = CHOICES.get(name, (0, None))
    found, total = differing(tokenizer, name), len(vectors(name))
    print(f"{name}: {total - len(found)} of {total} vectors")
    assert len(found) == count, found
    if undo:
        undo(tokenizer)
        assert differing(tokenizer, name) == []


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_the_other_vocabularies_are_refused(name):
    with pytest.raises(ModelError, match="tokenizer"):
        tokenizer_of(name)
