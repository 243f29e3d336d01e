"""Qwen4's layout: a tokenizer of remote code at the top, and a plain one in tokenizer-compat/."""

import json

import pytest

from tests.checkpoint.fake_hub import MODEL
from tests.support.tiny import write_tokenizer
from xrun.checkpoint import open_checkpoint
from xrun.prompt.tokenizer import Tokenizer
from xrun.quantize.staging import link_source

TEMPLATE = "Compat: {{ messages[0].content }}"
REMOTE = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}


def prompt():
    tokenizer = Tokenizer(open_checkpoint(MODEL), MODEL)
    return tokenizer.spell(tokenizer.encode_chat([{"role": "user", "content": "Hi"}]))


@pytest.mark.parametrize("top", ["no vocabulary", "an unusable one"])
def test_the_folder_is_fetched_and_preferred(hub, top):
    (compat := hub.folder / "tokenizer-compat").mkdir()
    write_tokenizer(compat)
    (compat / "chat_template.jinja").write_text(TEMPLATE)
    for file in ("tokenizer.json", "chat_template.jinja"):
        (hub.folder / file).unlink(missing_ok=True)
    (hub.folder / "tokenizer_config.json").write_text(json.dumps(REMOTE))
    if top == "an unusable one":
        (hub.folder / "tokenizer.model").write_text("for the remote code")
    assert prompt() == "Compat: Hi"


def test_a_folder_with_only_the_template_serves_the_top_vocabulary(hub):
    write_tokenizer(hub.folder)
    (compat := hub.folder / "tokenizer-compat").mkdir()
    (compat / "chat_template.jinja").write_text(TEMPLATE)
    assert prompt() == "Compat: Hi"


def test_a_cache_that_lacks_the_folder_is_completed(hub):
    (compat := hub.folder / "tokenizer-compat").mkdir()
    write_tokenizer(compat)
    (compat / "chat_template.jinja").write_text(TEMPLATE)
    for path in (open_checkpoint(MODEL).folder / compat.name).iterdir():
        path.unlink()
    assert prompt() == "Compat: Hi"


def test_auto_round_is_given_the_plain_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    (compat := tmp_path / "source/tokenizer-compat").mkdir(parents=True)
    write_tokenizer(compat)
    (compat / "chat_template.jinja").write_text(TEMPLATE)
    (compat.parent / "tokenizer_config.json").write_text(json.dumps(REMOTE))
    link_source(compat.parent, tmp_path / "view")
    seen, plain = (AutoTokenizer.from_pretrained(x) for x in (tmp_path / "view", compat))
    assert (seen.encode("Hello there"), seen.chat_template) == (
        plain.encode("Hello there"),
        TEMPLATE,
    )
