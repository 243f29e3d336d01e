"""Documented command lines, exit codes and JSON keys. Later releases may add keys."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import xrun
from tests.release.commands import OUTPUTS, batch_errors, call, released, run, schema_of
from tests.release.scripted import ANSWER, FILES

KEYS = released("keys")
EXAMPLES = (FILES / "examples.txt").read_text().splitlines()


def test_the_examples_of_the_docs_still_parse():
    """--help ends the run after the options are parsed, and before any model is opened."""
    assert call("chat", "--no-such-option", "--help")[0] == 2
    results = {line: call(*shlex.split(line)[1:], "--help") for line in EXAMPLES}
    assert {line: err for line, (code, _, err) in results.items() if code} == {}


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("-q INT8", "quantization", "int8"),
        ("-tp=2", "tensor_parallel_size", 2),
        ("--batch-size 3", "max_num_seqs", 3),
        ("--max-concurrency 3", "max_num_seqs", 3),
        ("--Max_Model_Len 1K --gpu-memory-util=0.9", "max_model_len", 1024),
        ("--dtype half", "dtype", "float16"),
        ("--no-enable-prefix-caching", "cached_prefixes", 0),
    ],
)
def test_other_spellings(scripted, words, key, value):
    assert run(f"plan --json {words}", scripted)[0][key] == value


def test_options_pasted_from_vllm_change_nothing(scripted):
    ignored = ["--trust-remote-code", "--disable-sliding-window"]
    engine = ["-m", str(scripted), "--backend", "torch", "--backend", "vllm"]
    code, out, err = call("chat", *engine, *ignored, "--no-stdin", "Hi")
    assert (code, out) == (0, f"{ANSWER}\n")
    assert [name for name in ignored if name not in err] == []


@pytest.mark.parametrize("command", ["chat", "plan", "batch", "bench", "eval", "quantize"])
def test_the_model_comes_from_its_variable(monkeypatch, command):
    monkeypatch.setenv("XRUN_MODEL", "./nowhere")
    Path("rows").write_text('{"prompt": "Hi"}')
    needs = {
        "chat": "--no-stdin Hi",
        "batch": "-i rows",
        "bench": "--dataset random",
        "eval": "--text rows",
        "quantize": "-o out",
    }
    code, _, err = call(command, *needs.get(command, "").split())
    assert (code, "nowhere" in err) == (3, True)


def test_the_variables_of_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path / "own"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("XRUN_CACHE_GIB", "3")
    (found,) = run("cache --json")
    assert (found["folder"], found["weights_limit_bytes"]) == (str(tmp_path / "own"), 3 * 2**30)
    monkeypatch.delenv("XRUN_CACHE")
    assert run("cache weights --json")[0]["folder"] == str(tmp_path / "xrun")


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (0, "chat --json --no-stdin --max-tokens 6 Hi"),
        (2, "chat --no-stdin --top-p 7 Hi"),
        (2, "chat --no-stdin --max-model-len 4 Hi"),
        (3, "plan -m ./nowhere"),
        (4, "batch --prompt Hi notes -o /dev/full"),
        (5, "chat --json --no-stdin --max-tokens 2 Hi"),
    ],
)
def test_exit_codes(scripted, code, line):
    Path("notes").write_text("Some notes.")
    run(line, scripted, code)


def spawn(*words, **streams):
    environment = os.environ | {"PYTHONPATH": str(Path(xrun.__file__).parents[1])}
    return subprocess.Popen([sys.executable, "-m", "xrun", *words], env=environment, **streams)


def test_an_interrupt_exits_with_130(scripted):
    with spawn("chat", "-m", scripted, "Hi", stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"a" * 2**21)  # More than a pipe holds, so xrun is reading by now.
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_a_closed_pipe_exits_with_141():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:  # noqa: PTH123
        assert spawn("--version", stdout=pipe).wait() == 141


def test_the_version():
    assert call("--version")[:2] == (0, f"xrun {xrun.__version__}\n")


def broken_keys(found, promised):
    """The promised keys that are missing or have a new type. An int may stand for a float."""
    return {
        path: (kinds, found.get(path))
        for path, kinds in promised.items()
        if not set(found.get(path, ["gone"])) <= {*kinds, *["int"] * ("float" in kinds)}
    }


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.full) if "ranks" in x else x for x in KEYS]
)
def test_json_keys(scripted, name):
    found = schema_of(OUTPUTS[name](scripted))
    broken = broken_keys(found, KEYS[name])
    if name.startswith("doctor"):  # A machine may lack a part, or have no problem to list.
        broken = {
            path: (then, now)
            for path, (then, now) in broken.items()
            if not (now and "null" in then + now)
            and not (path.startswith("$.problems[]") and "$.problems[]" not in found)
        }
    assert broken == {}


def test_a_lost_key_or_another_type_is_noticed():
    promised = schema_of([{"a": [{"b": 1}], "c": 0.5, "d": "x"}])
    assert not broken_keys(schema_of([{"a": [{"b": 2, "new": 1}], "c": 1, "d": ""}]), promised)
    changed = schema_of([{"a": [{}], "c": 0.5, "d": None}])
    assert list(broken_keys(changed, promised)) == ["$.a[].b", "$.d"]


def test_the_error_codes_of_batch(scripted):
    codes = {line["xrun"]["row"]: line["error"]["code"] for line in batch_errors(scripted)}
    assert codes == {
        1: "no_answer",
        2: "duplicate_custom_id",
        3: "invalid_json",
        4: "invalid_request",
    }
