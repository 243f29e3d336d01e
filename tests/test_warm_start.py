"""What transformers worked out for a model is kept, and must equal what it would say again."""

import json
import shutil
import subprocess
import sys

import pytest
from transformers import AutoConfig, AutoTokenizer

from tests.answer.conftest import write_sentencepiece
from tests.checkpoint.gguf.writer import write_gguf
from tests.support.drive import plan_for
from tests.support.tiny import CORPUS, edit_config
from tests.support.tiny_configs import FAMILIES
from xrun.checkpoint import open_checkpoint
from xrun.io import cache
from xrun.models.config import Config
from xrun.prompt.tokenizer import Tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_that_a_family_reads_is_that_of_transformers(tiny, family, monkeypatch):
    whole, get, asked = AutoConfig.from_pretrained(tiny(family)), Config.get, []

    def checked(self, key, default=None):
        part = whole.vision_config if self._own is self._tower else whole.get_text_config()
        if family.startswith("gemma4"):  # Its layers differ.
            part = part.per_layer_config[self.layer_type or 0]
        wanted = getattr(part, key, None)
        if key == "rope_parameters" and get(self, key) in wanted.values():
            wanted = get(self, key)  # It is that of one type of layer.
        if key not in asked:  # A family may go on to edit the rotary settings.
            assert get(self, key) == (list(wanted) if isinstance(wanted, tuple) else wanted), key
        asked.append(key)
        return get(self, key, default)

    vision = plan_for(tiny(family)).takes_images
    monkeypatch.setattr(Config, "get", checked)
    plan_for(tiny(family), vision=vision)
    assert "hidden_size" in asked


@pytest.mark.parametrize("as_gguf", [False, True])
def test_a_warm_answer_imports_no_transformers(tiny, tmp_path, as_gguf):
    code = (
        "import sys, xrun;"
        "xrun.load(sys.argv[1], backend='torch').generate('Hi', max_tokens=1);"
        "print('transformers' in sys.modules)"
    )
    model = shutil.copytree(tiny("llama3"), tmp_path / "model")
    if as_gguf:
        model = write_gguf(model, tmp_path / "m.gguf", changes={"tokenizer.mark": str(tmp_path)})
    command = [sys.executable, "-c", code, model]
    assert [subprocess.check_output(command, text=True) for _ in range(2)] == ["True\n", "False\n"]


def test_a_new_release_of_a_library_starts_afresh(monkeypatch, tmp_path):
    answers = iter(range(3))

    def ask():
        return cache.cached("answer", tmp_path, lambda: next(answers))

    assert [ask(), ask()] == [0, 0]
    monkeypatch.setattr(cache.metadata, "version", lambda name: "99")
    assert ask() == 1


def test_an_edited_config_is_noticed(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    for length in (300, 301):
        edit_config(folder, max_position_embeddings=length)
        assert plan_for(folder, max_model_len=None).max_model_len == length


def assert_as_in_transformers(folder):
    wanted, chat = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "Hi é"}]
    for _ in ("cold", "warm"):
        found = Tokenizer(folder, "model")
        assert found.backend.to_str() == wanted.backend_tokenizer.to_str()
        assert found.special_tokens == wanted.special_tokens_map
        assert found.encode(CORPUS) == wanted.encode(CORPUS)
        ids = wanted.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        assert found.encode_chat(chat) == ids


def test_the_tokenizer_follows_each_change_of_its_files(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": "{{ picture }}{{ messages[0].content }}"}]
    for settings in (
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "bos_token": "<|im_start|>"},
        {"extra_special_tokens": {"picture": "<picture>"}, "chat_template": named},
    ):
        settings = {"chat_template": "{{ bos_token }}{{ messages[0].content }}"} | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        assert_as_in_transformers(folder)


def test_sentencepiece_and_a_real_tokenizer(smol, tmp_path):
    write_sentencepiece(tmp_path)
    assert_as_in_transformers(tmp_path)
    assert_as_in_transformers(open_checkpoint(smol).folder)
