"""A wrongly typed option is refused by name, and Python's other spellings of a right one work."""

import subprocess
import sys
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from PIL import Image

from xrun.errors import UsageError
from xrun.images.source import ImageFile
from xrun.options import EngineOptions
from xrun.settings import Settings

FIELDS = [(kind, field.name) for kind in (Settings, EngineOptions) for field in fields(kind)]
PICTURE, FILE = Image.new("RGB", (1, 1)), ImageFile("a", b"")


@pytest.mark.parametrize("value", [object(), 1j])
def test_every_field_is_checked(value):
    for kind, name in FIELDS:
        with pytest.raises(UsageError, match=name.replace("_", "[-_]")):
            replace(kind(), **{name: value})


@pytest.mark.parametrize(
    ("kind", "name", "value", "wanted"),
    [
        (Settings, "stop", 5, "a string or a list of strings"),
        (Settings, "stop", ["a", 5], "a string or a list of strings"),
        (Settings, "stop", b"end", "a string or a list of strings"),
        (Settings, "raw", "no", "true or false"),
        (Settings, "ignore_eos", 2, "true or false"),
        (Settings, "system", 5, "a string"),
        (Settings, "system", Path("system.txt"), "a string"),
        (Settings, "temperature", "0.5", "a number"),
        (Settings, "temperature", True, "a number"),
        (Settings, "seed", True, "a whole number"),
        (Settings, "max_tokens", 2.5, "a whole number"),
        (Settings, "images", 5, "a list"),
        (Settings, "generation_config", None, "a string"),
        (Settings, "override_generation_config", 5, "a JSON object"),
        (Settings, "override_generation_config", {1: 2}, "a JSON object"),
        (Settings, "override_generation_config", {"do_sample": "no"}, "true or false"),
        (EngineOptions, "model", None, "a string"),
        (EngineOptions, "revision", 1234567, "a string"),
        (EngineOptions, "enable_prefix_caching", "false", "true or false"),
        (EngineOptions, "block_size", None, "a whole number"),
    ],
)
def test_the_error_says_what_is_wanted(kind, name, value, wanted):
    with pytest.raises(UsageError, match=f"{name} must be {wanted}, not"):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("kind", "name", "value", "stored"),
    [
        (EngineOptions, "model", Path("a/b"), "a/b"),
        (EngineOptions, "dtype", torch.float16, "torch.float16"),
        (EngineOptions, "kv_cache_dtype", np.dtype("float16"), "float16"),
        (EngineOptions, "device", torch.device("cpu"), "cpu"),
        (EngineOptions, "quantization", None, "auto"),
        (EngineOptions, "max_model_len", np.int64(64), 64),
        (EngineOptions, "enforce_eager", 1, True),
        (EngineOptions, "vision", None, False),
        (EngineOptions, "enable_prefix_caching", 0, False),
        (Settings, "raw", np.True_, True),
        (Settings, "temperature", 1, 1),  # Batch output stores a digest of its spelling.
        (Settings, "top_p", np.float32(0.5), 0.5),
        (Settings, "top_p", Fraction(1, 2), 0.5),
        (Settings, "stop", {"end"}, ("end",)),
        (Settings, "stop", np.array(["end"]), ("end",)),
        (Settings, "images", Path("a.png"), (Path("a.png"),)),
        (Settings, "images", PICTURE, (PICTURE,)),
        (Settings, "images", FILE, (FILE,)),
        (Settings, "chat_template_kwargs", MappingProxyType({"a": 1}), {"a": 1}),
    ],
)
def test_other_spellings(kind, name, value, stored):
    found = vars(kind(**{name: value}))[name]
    assert (found, type(found)) == (stored, type(stored))


def test_help_imports_neither_torch_nor_pydantic():
    code = "import sys; from xrun.cli.main import main; main(['--help']); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert {"torch", "pydantic", "typer"} & set(out.stdout.splitlines()[-1].split()) == {"typer"}
