"""A checkpoint's tokenizer files, converted by transformers once.

AutoTokenizer scans every model of transformers, imports a config class and rebuilds the vocabulary,
which takes seconds. What it makes is cached, and loads through a class that needs none of that.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from xrun.checkpoint.layout import CONFIG, TOKENIZER_FILES, VOCABULARIES
from xrun.errors import ModelError, first_line
from xrun.io.cache import cached
from xrun.io.files import nameless_file

_FILES = (CONFIG, *TOKENIZER_FILES, "tekken.json")


def load_tokenizer(folder: Path, name: str) -> Any:
    # Without this check transformers builds an empty tokenizer, and says nothing.
    if not any((folder / file).is_file() for file in VOCABULARIES):
        raise ModelError(
            f"{name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it "
            "from the model that it was made from."
        )
    import transformers

    try:
        # transformers has exceptions for some models, which it knows by their paths.
        facts = (folder, _digests(folder))
        layout, settings = cached("tokenizer", facts, lambda: _convert(folder, name))
        with os.fdopen(descriptor := nameless_file(), "wb") as file:
            file.write(layout.encode())
            file.seek(0)
            path = f"/dev/fd/{descriptor}"  # Given an object, it would make a copy of it.
            return transformers.TokenizersBackend(tokenizer_file=path, **settings)
    except ModelError:
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ModelError(
            f"The tokenizer of {name} cannot be read: {first_line(error)}\n"
            "Fetch its files again. A tokenizer that needs the checkpoint's own code cannot run."
        ) from error


def _digests(folder: Path) -> list[tuple[str, str]]:
    paths = sorted(path for pattern in _FILES for path in folder.glob(pattern) if path.is_file())
    return [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths]


def _convert(folder: Path, name: str) -> tuple[str, dict[str, Any]]:
    from transformers import AutoTokenizer

    found: Any = AutoTokenizer.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )
    if not hasattr(found, "backend_tokenizer"):
        raise ModelError(
            f"{name} has a kind of tokenizer that xrun cannot use. Add a tokenizer.json."
        )
    named = found.special_tokens_map
    usual = {key: named.pop(key) for key in type(found).SPECIAL_TOKENS_ATTRIBUTES if key in named}
    settings = {"chat_template": found.chat_template, **usual, "extra_special_tokens": named}
    return found.backend_tokenizer.to_str(), settings
