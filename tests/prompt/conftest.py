import functools
import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.prompt.templates import QUIRKS
from tests.support.real_files import real_file
from tests.support.tiny import write_tokenizer
from xrun.prompt.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def templated(tmp_path_factory):
    """The tiny tokenizer with a template, or with several by name."""

    def make(template):
        write_tokenizer(folder := tmp_path_factory.mktemp("templated"))
        named = template if isinstance(template, dict) else {"default": template}
        (folder / "chat_template.jinja").unlink()
        config = json.loads((folder / "tokenizer_config.json").read_text())
        config["chat_template"] = [{"name": name, "template": text} for name, text in named.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return Tokenizer(folder, "tiny")

    return make


@pytest.fixture(scope="session")
def named(templated):
    """The tokenizer of a quirk, of a file among the test data, or of a model on the hub."""

    @functools.cache
    def get(name):
        if name in QUIRKS:
            return templated(QUIRKS[name])
        if name.endswith(".jinja"):
            return templated(real_file(name).read_text())
        if name.endswith(".json"):
            return templated(json.loads(real_file(name).read_text())["chat_template"])
        files = ["*.json", "*.jinja", "merges.txt"]
        return Tokenizer(Path(snapshot_download(name, allow_patterns=files)), name)

    return get
