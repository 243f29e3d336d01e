"""A checkpoint's tokenizer files, converted by transformers once.

AutoTokenizer scans every model of transformers, imports a config class and rebuilds the vocabulary,
which takes seconds. What it makes is cached, and loads through a class that needs none of that.
"""

import errno
import hashlib
import json
import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xrun.checkpoint import Checkpoint
from xrun.checkpoint.gguf.checkpoint import GgufCheckpoint
from xrun.checkpoint.gguf.metadata import Metadata
from xrun.checkpoint.layout import (
    COMPAT_FOLDER,
    CONFIG,
    TEKKEN,
    TIKTOKEN,
    TOKENIZER,
    TOKENIZER_FILES,
    VOCABULARIES,
)
from xrun.checkpoint.safetensors_file import BadFileError, refuse_lfs_pointer
from xrun.errors import ModelError, first_line
from xrun.io.cache import cached
from xrun.io.files import nameless_file

_SETTINGS, _OLD_TEMPLATE = "tokenizer_config.json", "chat_template.json"
_TEMPLATE = "chat_template.jinja"
_TEKKEN_SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
_RANKS = re.compile(rb"(?:[A-Za-z0-9+/=]+ \d+\s*)++")  # tiktoken's lines


def load_tokenizer(source: Path | Checkpoint, name: str) -> Any:
    if isinstance(source, GgufCheckpoint):
        from xrun.prompt.gguf_tokenizer import converted

        return _restore(*converted(Metadata(name, source.metadata)))
    folder = source if isinstance(source, Path) else source.folder
    compat = folder / COMPAT_FOLDER
    loaded = _from_folder(compat if _vocabulary(compat) else folder, name)
    if compat.is_dir():  # Either folder may have the template without a vocabulary.
        own = _template_in(compat, name) or loaded.chat_template
        loaded.chat_template = own or _template_in(folder, name)
    return loaded


def _vocabulary(folder: Path) -> str | None:
    return next((file for file in VOCABULARIES if (folder / file).is_file()), None)


def _template_in(folder: Path, name: str) -> str | None:
    for path in (folder / file for file in (_TEMPLATE, _SETTINGS, _OLD_TEMPLATE)):
        if path.is_file():
            _check(path, name)
            text = path.read_bytes().decode()
            found = text if path.name == _TEMPLATE else json.loads(text).get("chat_template")
            if found and isinstance(found, str):
                return found
    return None


def _from_folder(folder: Path, name: str) -> Any:
    vocabulary = _vocabulary(folder)
    # Without this check transformers builds an empty tokenizer, and says nothing.
    if not vocabulary:
        raise ModelError(
            f"{name} has no tokenizer. Copy tokenizer.json and tokenizer_config.json into it "
            "from the model that it was made from."
        )
    try:
        # transformers has exceptions for some models, which it knows by their paths.
        facts = (folder, _digests(folder), _has_mistral_common())
        return _restore(*cached("tokenizer", facts, lambda: _convert(folder, vocabulary, name)))
    except ModelError:
        raise
    except Exception as error:  # The tokenizers library raises a bare Exception.
        if getattr(error, "errno", None) in (errno.EFBIG, errno.ENOMEM):
            raise  # The fault is a limit of this process.
        # The libraries' messages name no file.
        for each in _files(folder):
            if each.name == vocabulary or each.name not in (*VOCABULARIES, "merges.txt"):
                _check(each, name)
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else first_line(error)
        fix = "Fetch its files again" + ("" if vocabulary == TOKENIZER else f", or add {TOKENIZER}")
        raise ModelError(
            f"The tokenizer of {name} cannot be read from {vocabulary} and its settings: {cause}\n"
            f"{fix}. A tokenizer that needs the checkpoint's own code cannot run."
        ) from error


def _restore(layout: str, settings: dict[str, Any]) -> Any:
    import transformers

    with os.fdopen(descriptor := nameless_file(), "wb") as file:
        file.write(layout.encode())
        file.seek(0)
        path = f"/dev/fd/{descriptor}"  # Given an object, it would make a copy of it.
        return transformers.TokenizersBackend(tokenizer_file=path, **settings)


def _files(folder: Path) -> list[Path]:
    paths = (path for pattern in (CONFIG, *TOKENIZER_FILES) for path in folder.glob(pattern))
    return sorted(path for path in paths if path.is_file())


def _digests(folder: Path) -> list[tuple[Path, str]]:
    return [(path, hashlib.sha256(path.read_bytes()).hexdigest()) for path in _files(folder)]


def _has_mistral_common() -> bool:
    return find_spec("mistral_common") is not None


def _convert(folder: Path, vocabulary: str, name: str) -> tuple[str, dict[str, Any]]:
    path = folder / _SETTINGS
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    # Damage to these would load in silence.
    for file in {"vocab.json": ["merges.txt"], TOKENIZER: []}.get(vocabulary, [vocabulary]):
        _check(folder / file, name)
    for path in folder.glob("*.jinja"):
        _check(path, name)
    found = _load(folder, vocabulary, config, name)
    if not hasattr(found, "backend_tokenizer") or found.vocab_size <= len(found.all_special_ids):
        raise ModelError(
            f"{name} has a kind of tokenizer that xrun cannot use. Add a tokenizer.json."
        )
    named = found.special_tokens_map
    usual = {key: named.pop(key) for key in type(found).SPECIAL_TOKENS_ATTRIBUTES if key in named}
    template = _templates(folder, found.chat_template, config, name)
    settings = {"chat_template": template, **usual, "extra_special_tokens": named}
    return found.backend_tokenizer.to_str(), settings


def _load(folder: Path, vocabulary: str, config: dict[str, Any], name: str) -> Any:
    from unittest.mock import patch

    from transformers import AutoTokenizer, TokenizersBackend

    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    if vocabulary not in (TOKENIZER, "vocab.json"):
        options["vocab_file"] = str(folder / vocabulary)  # Else the folder's order chooses it.
    if vocabulary == TEKKEN:
        options |= {key: value for key, value in _TEKKEN_SETTINGS.items() if key not in config}
        try:
            return TokenizersBackend.from_pretrained(folder, **options)
        except ImportError as error:
            raise ModelError(
                f"The {TEKKEN} of {name} is of the older kind, which lists no control tokens.\n"
                "Run `pip install mistral-common`, which knows them, or add a tokenizer.json."
            ) from error
    # tiktoken would keep a copy under the file's path, and go on reading that after a change.
    with patch.dict(os.environ, TIKTOKEN_CACHE_DIR=""):
        # mistral-common's own tokenizer has no chat template and no place for grammars.
        return AutoTokenizer.from_pretrained(folder, mistral_format=False, **options)


def _templates(folder: Path, found: Any, config: dict[str, Any], name: str) -> Any:
    """Where AutoTokenizer finds no default template, look where else transformers keeps one."""
    if found and (not isinstance(found, dict) or "default" in found):
        return found
    if (path := folder / _OLD_TEMPLATE).is_file():
        _check(path, name)
        default = json.loads(path.read_bytes())["chat_template"]
    elif (folder / TEKKEN).is_file() and _has_mistral_common() and not found:
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        _check(folder / TEKKEN, name)
        default = convert_tekken_tokenizer(str(folder / TEKKEN)).chat_template
    else:
        default = config.get("chat_template")  # additional_chat_templates/ hides it.
    if not found:
        return default
    return {"default": default, **found} if isinstance(default, str) else found


def _check(path: Path, name: str) -> None:
    try:
        content = path.read_bytes()
        refuse_lfs_pointer(content)
        _check_content(path, content)
    except (BadFileError, OSError) as error:
        problem = f"cannot be opened ({error.strerror})" if isinstance(error, OSError) else error
        fix = getattr(error, "fix", None) or "Fetch that file again."
        raise ModelError(
            f"The tokenizer of {name} cannot be read: {path.name} {problem}.\n{fix}"
        ) from error


def _check_content(path: Path, content: bytes) -> None:
    if path.suffix == ".model":
        if not _RANKS.fullmatch(content) and (path.name == TIKTOKEN or not _is_whole(content)):
            raise BadFileError("is neither a whole SentencePiece model nor a list of tiktoken's")
        return
    try:
        text = content.decode()
        value = json.loads(text) if path.suffix == ".json" else {}
    except (ValueError, RecursionError) as error:
        kind = "UTF-8" if isinstance(error, UnicodeError) else "JSON"
        raise BadFileError(f"is not valid {kind} ({error})") from error
    if not isinstance(value, dict):
        raise BadFileError("does not hold a JSON object")
    if path.name == _OLD_TEMPLATE and not isinstance(value.get("chat_template"), str | list):
        raise BadFileError('has no "chat_template"')
    if path.name == "merges.txt" and not text:
        raise BadFileError("is empty")


def _is_whole(content: bytes) -> bool:
    """A SentencePiece model that is cut between two pieces still parses, but lacks what follows."""
    from google.protobuf.message import DecodeError
    from transformers.convert_slow_tokenizer import import_protobuf

    try:
        return bool(import_protobuf().ModelProto.FromString(content).HasField("trainer_spec"))
    except DecodeError:
        return False
