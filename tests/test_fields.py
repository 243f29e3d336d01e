"""A wrongly typed option is refused by name, and Python's other spellings of a right one work."""

import math
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch
from PIL import Image

from xrun.cli.chat import settable
from xrun.cli.main import main
from xrun.errors import UsageError
from xrun.fields import Setting, declared
from xrun.io.image_files import ImageFile
from xrun.kernels.layouts.operand import BLOCK
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.runtime.kernel import LANES
from xrun.options import EngineOptions
from xrun.protocols.request import FIELD_NAMES, read_body
from xrun.quant.formats.detect import METHODS
from xrun.quant.policy import AT_LOAD
from xrun.sampling import Sampling
from xrun.settings import Settings

FIELDS = [(kind, field.name) for kind in (Settings, EngineOptions) for field in fields(kind)]
PICTURE, FILE = Image.new("RGB", (1, 1)), ImageFile("a", b"")


@pytest.mark.parametrize("value", [object(), 1j])
def test_every_field_is_checked(value):
    for kind, name in FIELDS:
        with pytest.raises(UsageError, match=f"^{name} must") as caught:
            replace(kind(), **{name: value})
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.param, error.code) == (name, "invalid_value")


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
        (Settings, "tool_call_parser", "torch.hermes", "one of"),
        (Settings, "images", 5, "a list"),
        (Settings, "generation_config", None, "one of auto, vllm"),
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
    with pytest.raises(UsageError, match=f"{name} must be {wanted}( .*)?, not"):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("kind", "name", "value", "stored"),
    [
        (EngineOptions, "model", Path("a/b"), "a/b"),
        (EngineOptions, "dtype", torch.float16, "float16"),
        (EngineOptions, "quantization", "GPTQ-Marlin", "gptq"),
        (EngineOptions, "max_num_seqs", 4.0, 4),
        (Settings, "top_k", 20.0, 20),
        (Settings, "tool_choice", "NONE", "NONE"),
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


@pytest.mark.parametrize("value", [0, 1.01, math.nan, math.inf, 10**400])
def test_bounds(value):
    with pytest.raises(UsageError, match="top_p must be a number above 0 up to 1, not"):
        Settings(top_p=value)


def test_the_declarations_agree_with_the_kernels():
    """They repeat these values, whose modules import torch."""
    options = declared(EngineOptions)
    assert set(options["quantization"].choices) == {"auto", *AT_LOAD, *METHODS}
    kinds = {name.removeprefix("fp8_") for name in options["kv_cache_dtype"].choices}
    assert kinds == {"auto", "fp8", "int8", "int4", *FLOATS}
    assert options["group_size"].bounds["multiple_of"] == BLOCK
    assert options["block_size"].bounds["multiple_of"] == LANES


def test_each_front_end_spells_an_option_in_its_way(capsys):
    assert main(["chat", "--top-p", "7", "Hi"]) == 2
    assert "error: --top-p must" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"^top_p must") as caught:
        Settings(top_p=7)
    assert caught.value.render(settable.COMMANDS).startswith("/set top_p must")
    with pytest.raises(UsageError) as caught:
        read_body({"prompt": "Hi", "top_p": 7}, Settings())
    assert caught.value.render(FIELD_NAMES).startswith("top_p must")


def test_whole_numbers_may_have_a_point():
    body = {"prompt": "Hi", "max_completion_tokens": 5.0, "top_logprobs": 2.0, "seed": 1.0}
    settings = read_body(body, Settings()).settings
    assert repr([settings.max_tokens, settings.logprobs, settings.seed]) == "[5, 2, 1]"
    settings = Settings(override_generation_config={"max_new_tokens": 5.0, "top_k": 3.0})
    assert repr([settings.token_limit, settings.sampling({}).top_k]) == "[5, 3]"


def takes_whole_numbers(each):
    return int in each.kinds and float not in each.kinds


@pytest.mark.parametrize("kind", [Settings, Sampling, EngineOptions])
def test_every_whole_number_may_have_a_point_and_nothing_after_it(kind):
    found = list(filter(takes_whole_numbers, declared(kind).values()))
    assert found
    for each in found:
        number = each.bounds.get("multiple_of", 2)
        for given in (float(number), np.float32(number)):
            assert repr(each.check(given)) == str(number), each.name
        for given in (number + 0.5, True, float("nan"), float("inf")):
            with pytest.raises(UsageError, match="whole number"):
                each.check(given)


def test_a_list_of_whole_numbers_may_have_points():
    ids = Setting(name="ids", type=Sequence[int] | None)
    assert repr(ids.check([20.0, np.int64(3), 4])) == "[20, 3, 4]"
    for given in ([20.5], [True]):
        with pytest.raises(UsageError, match="a list of whole numbers"):
            ids.check(given)


@pytest.mark.parametrize("seed", [-1, -1.0, np.int64(-1)])
def test_a_seed_of_minus_one_asks_for_a_fresh_one(seed):
    for settings in (
        Settings(seed=seed),
        Settings(override_generation_config={"seed": seed}),
        read_body({"prompt": "Hi", "seed": seed}, Settings(seed=7)).settings,
    ):
        assert settings.sampling({}).seed is None


def test_help_imports_neither_torch_nor_pydantic():
    code = "import sys; from xrun.cli.main import main; main(['--help']); print(*sys.modules)"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert {"torch", "pydantic", "typer"} & set(out.stdout.splitlines()[-1].split()) == {"typer"}
