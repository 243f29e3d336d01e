"""What transformers worked out for a model is kept, and must equal what it would say again."""

import shutil
import subprocess
import sys

import pytest
from transformers import AutoConfig, AutoTokenizer

from tests.drive import plan_for
from tests.tiny import FAMILIES, edit_config
from xrun.models.config import Config
from xrun.text.tokenizer import Tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_that_a_family_reads_is_that_of_transformers(tiny, family, monkeypatch):
    whole, get, asked = AutoConfig.from_pretrained(tiny(family)), Config.get, []

    def checked(self, key, default=None):
        part = whole.vision_config if self._own is self._tower else whole.get_text_config()
        wanted = getattr(part, key, None)
        if key not in asked:  # A family may go on to edit the rotary settings.
            assert get(self, key) == (list(wanted) if isinstance(wanted, tuple) else wanted), key
        asked.append(key)
        return get(self, key, default)

    vision = plan_for(tiny(family)).takes_images
    monkeypatch.setattr(Config, "get", checked)
    plan_for(tiny(family), vision=vision)
    assert "hidden_size" in asked


def test_a_warm_start_imports_no_config_class(tiny):
    code = (
        "import sys, xrun; from xrun.options import EngineOptions;"
        "xrun.LLM(EngineOptions(model=sys.argv[1]));"
        "print('transformers.models.llama.configuration_llama' in sys.modules)"
    )
    folder = tiny("llama", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    command = [sys.executable, "-c", code, folder]
    assert [subprocess.check_output(command, text=True) for _ in range(2)] == ["True\n", "False\n"]


def test_an_edited_config_is_noticed(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    for length in (300, 301):
        edit_config(folder, max_position_embeddings=length)
        assert plan_for(folder, max_model_len=None).max_model_len == length


def test_the_tokenizer_follows_its_files_warm_as_well_as_cold(tiny, tmp_path):
    folder, classes = shutil.copytree(tiny("llama"), tmp_path / "model"), set()
    for name in ("TokenizersBackend", "Qwen2Tokenizer"):
        (folder / "tokenizer_config.json").write_text(f'{{"tokenizer_class": "{name}"}}')
        wanted = AutoTokenizer.from_pretrained(folder)
        for _ in range(2):
            found = Tokenizer(folder, "model").transformers
            assert found.backend_tokenizer.to_str() == wanted.backend_tokenizer.to_str()
            assert found.special_tokens_map == wanted.special_tokens_map
            classes.add(type(found))
    assert len(classes) == 2
