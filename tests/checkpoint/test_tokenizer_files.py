"""Each kind of vocabulary gives the tokens of the library that it comes from."""

import base64
import io
import json
import os
from importlib.util import find_spec

import pytest
import sentencepiece
import tiktoken
import tokenizers

from tests.support.tiny import CORPUS, write_tokenizer
from xrun.errors import ModelError
from xrun.prompt.tokenizer import Tokenizer

TEXT = "the sky is there, é☃ 12"
TEMPLATE = "{{ messages[0].content }}{{ eos_token }}"
PIECES = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"ky", b" s"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


def save(folder, file, value):
    (folder / file).write_text(json.dumps(value))


def describe(folder, model_type, **settings):
    save(folder, "config.json", {"model_type": model_type})
    save(folder, "tokenizer_config.json", {"chat_template": TEMPLATE, **settings})


def by_tiktoken(pieces):
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    encoding = tiktoken.Encoding("x", pat_str=r" ?\S+", mergeable_ranks=ranks, special_tokens={})
    return encoding.encode(TEXT)


def write_sentencepiece(folder, model_type="llama"):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=340,
        byte_fallback=True,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer.model.v3").write_bytes(model.getvalue())
    describe(folder, model_type, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return oracle.encode(TEXT, add_bos=True)


def write_tiktoken(folder, file="tiktoken.model", pieces=PIECES):
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    (folder / file).write_bytes(b"".join(lines))
    describe(folder, "llama", tokenizer_class="PreTrainedTokenizerFast", eos_token="</s>")
    return by_tiktoken(pieces)


def write_tekken(folder):
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    sizes = {"default_vocab_size": len(PIECES) + 8, "default_num_special_tokens": 8}
    tekken = {
        "config": {"pattern": r" ?\S+", "version": "v7", **sizes},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for rank, piece in enumerate(PIECES)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(controls)
        ],
    }
    save(folder, "tekken.json", tekken)
    describe(folder, "mistral")
    return [1, *(token + 8 for token in by_tiktoken(PIECES))]


def write_json(folder):
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


def write_json_beside_others(folder):
    write_tekken(folder)
    (folder / "tokenizer.model").write_bytes(LFS_POINTER)
    return write_json(folder)


def write_merges(folder):
    tokens = write_json(folder)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    describe(folder, "llama", tokenizer_class="GPT2Tokenizer")
    return tokens


KINDS = {
    "sentencepiece": write_sentencepiece,
    "mistral's sentencepiece": lambda folder: write_sentencepiece(folder, "mistral"),
    "tiktoken": write_tiktoken,
    "llama 3's tiktoken": lambda folder: write_tiktoken(folder, "tokenizer.model"),
    "tekken": write_tekken,
    "json": write_json,
    "json beside others": write_json_beside_others,
    "merges": write_merges,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_own_librarys_tokens(tmp_path, kind):
    wanted = KINDS[kind](tmp_path)
    for _ in ("cold", "warm"):
        tokenizer = Tokenizer(tmp_path, "model")
        assert tokenizer.encode(TEXT) == wanted
        assert tokenizer.decode(wanted) == TEXT
        *text, end = tokenizer.encode_chat([{"role": "user", "content": TEXT}])
        assert tokenizer.decode(text) == TEXT
        assert end == tokenizer.transformers.eos_token_id


@pytest.mark.skipif(bool(find_spec("mistral_common")), reason="mistral-common reads it")
def test_the_older_tekken_names_the_package_that_it_needs(tmp_path):
    write_tekken(tmp_path)
    tekken = json.loads((tmp_path / "tekken.json").read_text())
    save(tmp_path, "tekken.json", {key: tekken[key] for key in ("config", "vocab")})
    with pytest.raises(ModelError, match="pip install mistral-common"):
        Tokenizer(tmp_path, "model")


def test_a_changed_tiktoken_file_is_read_again(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", cache := str(tmp_path_factory.mktemp("tiktoken")))
    for pieces in (PIECES, PIECES[:257]):
        wanted = write_tiktoken(tmp_path, pieces=pieces)
        assert Tokenizer(tmp_path, "model").encode(TEXT) == wanted
    assert os.environ["TIKTOKEN_CACHE_DIR"] == cache


def test_templates_are_found_wherever_transformers_keeps_them(tmp_path):
    def templates():
        return Tokenizer(tmp_path, "model").transformers.chat_template

    write_json(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    save(tmp_path, "chat_template.json", {"chat_template": "old"})
    assert templates() == "old"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert templates() == {"default": "old", "tool_use": "tools"}
    (tmp_path / "chat_template.json").unlink()
    describe(tmp_path, "llama", tokenizer_class="PreTrainedTokenizerFast")
    assert templates() == {"default": TEMPLATE, "tool_use": "tools"}
    (tmp_path / "chat_template.jinja").write_text("new")
    assert templates() == {"default": "new", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("kind", "file", "damage", "cause"),
    [
        ("sentencepiece", "tokenizer.model", lambda data: data[:1001], "Error parsing"),
        ("sentencepiece", "tokenizer.model", lambda data: data[: 2 + data[1]], "whole"),
        ("sentencepiece", "tokenizer.model", lambda data: LFS_POINTER, "LFS pointer"),
        ("tiktoken", "tiktoken.model", lambda data: b"<html>", "Error parsing"),
        ("tekken", "tekken.json", lambda data: data[:99], "line 1 column"),
        ("tekken", "tekken.json", lambda data: b"{}", "'config' is missing"),
        ("merges", "merges.txt", lambda data: None, "No such file"),
        ("merges", "merges.txt", lambda data: b"", "empty"),
        ("merges", "vocab.json", lambda data: b"[]", "Bad vocabulary json"),
        ("json", "tokenizer.json", lambda data: LFS_POINTER, "git lfs pull"),
        ("json", "tokenizer_config.json", lambda data: data[:9], "Unterminated string"),
        ("json", "chat_template.jinja", lambda data: LFS_POINTER, "git lfs pull"),
        ("json", "chat_template.jinja", lambda data: b"\xff", "utf-8"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, kind, file, damage, cause):
    KINDS[kind](tmp_path)
    content = damage((tmp_path / file).read_bytes())
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(ModelError, match=rf"(?s){file}.*{cause}"):
        Tokenizer(tmp_path, "model")
