"""One answer: prompts, pipes, --json, exit codes, and outputs that fail."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.tiny import edit_config
from xrun.cli import stdin
from xrun.cli.terminal import Terminal
from xrun.engine.engine import Engine

QUESTION = "Why is the sky blue?"
SHORT = ("--max-tokens", 8)


@pytest.fixture
def pipe(monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(reader) as source, os.fdopen(writer, "wb") as sink:
        monkeypatch.setattr(sys, "stdin", source)
        yield sink


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def tokens_of(result):
    code, out, _ = result
    assert code == 0
    return json.loads(out)["token_ids"]


@pytest.mark.parametrize("backend", ["sycl", "TORCH"])
def test_standard_output_holds_the_answer_and_nothing_else(xrun, expect, backend):
    code, out, err = xrun("chat", QUESTION, *SHORT, "--backend", backend)
    expected = expect(QUESTION)
    assert (code, out) == (0, expected.text + "\n")
    assert backend.lower() in err
    assert f"{len(expected.prompt)} tokens in" in err
    assert "\x1b" not in err


def test_the_json_record(xrun, expect):
    code, out, err = xrun("chat", QUESTION, *SHORT, "--system", "Be brief.", "--json", "--quiet")
    expected, record = expect(QUESTION, system="Be brief."), json.loads(out)
    timings, plan = record.pop("timings"), record.pop("plan")
    assert (code, err) == (0, "")
    assert record == {
        "text": expected.text,
        "reasoning": None,
        "tool_calls": [],
        "finish_reason": "length",
        "token_ids": expected.tokens,
        "logprobs": None,
        "usage": {
            "prompt_tokens": len(expected.prompt),
            "cached_tokens": 0,
            "completion_tokens": 8,
        },
        "speculation": None,
    }
    assert list(timings) == ["load_s", "ttft_s", "prefill_tokens_per_s", "decode_tokens_per_s"]
    assert min(timings.values()) > 0
    assert plan.keys() >= {"device", "backend", "dtype", "kv_cache_dtype", "tensor_parallel_size"}


@pytest.mark.parametrize(
    ("piped", "arguments", "asked"),
    [
        (b"One, two\n", [], "One, two"),
        (b"One, two\n", ["Go on"], "One, two\n\nGo on"),
        (b"\xef\xbb\xbfOne,\r\ntwo\r\n", [], "One,\ntwo"),
        (b"caf\xe9 \x93now\x94", ["--encoding", "cp1252"], "café “now”"),
        (b"", ["Go on"], "Go on"),
        (b"\0", ["Go on", "--no-stdin"], "Go on"),
        ("café\r\nnaïve\r\n".encode("utf-16"), ["--", "--json"], "café\nnaïve\n\n--json"),
        (b"One<|im_end|>\n", ["--raw"], "One<|im_end|>\n"),
    ],
)
def test_piped_text_comes_before_the_prompt(xrun, expect, pipe, piped, arguments, asked):
    pipe.write(piped)
    pipe.close()
    expected = expect(asked, raw="--raw" in arguments)
    assert tokens_of(xrun("chat", *SHORT, "--json", *arguments)) == expected.tokens


@pytest.mark.parametrize(
    ("piped", "message"),
    [(b" \n", "no prompt"), (b"\x7fELF\0", "binary"), (b"Chlo\xc3\xa9\ncaf\xe9", "line 2")],
)
def test_a_pipe_without_text_is_refused(xrun, pipe, piped, message):
    pipe.write(piped)
    pipe.close()
    code, out, err = xrun("chat")
    assert (code, out, message in err) == (2, "", True)


@pytest.mark.parametrize(
    ("piped", "arguments", "warned"),
    [(b"", [], True), (b"\n", [], True), (b"a", [], False), (b"", ["--no-stdin"], False)],
)
def test_an_empty_pipe_gets_a_warning(xrun, pipe, piped, arguments, warned):
    pipe.write(piped)
    pipe.close()
    code, _, err = xrun("chat", QUESTION, *SHORT, "--quiet", *arguments)
    assert (code, "The pipe was empty" in err) == (0, warned)


@pytest.mark.parametrize(
    "arguments",
    [
        ["caf\udce9"],
        *(["Hi", flag, "caf\udce9"] for flag in ("--system", "--stop", "--reasoning-effort")),
        *(["Hi", flag, '{"const": "\udce9"}'] for flag in ("--schema", "--logit-bias")),
    ],
)
def test_an_argument_with_a_stray_byte_is_refused(xrun, arguments):
    code, out, err = xrun("chat", "--encoding", "cp1252", *arguments)
    assert (code, out, "An argument is not valid UTF-8" in err) == (2, "", True)


@pytest.mark.parametrize("mode", ["r", "w"])  # nohup leaves it open for writing.
def test_the_null_device_as_input(xrun, expect, monkeypatch, mode):
    with Path(os.devnull).open(mode) as null:
        monkeypatch.setattr(sys, "stdin", null)
        assert tokens_of(xrun("chat", QUESTION, *SHORT, "--json")) == expect(QUESTION).tokens
        assert "empty" not in xrun("chat", QUESTION, *SHORT)[2]
        code, out, err = xrun("chat")
    assert (code, out, "no prompt" in err) == (2, "", True)


def test_logprobs_are_those_of_transformers(xrun, expect, tiny):
    expected = expect(QUESTION)
    model = AutoModelForCausalLM.from_pretrained(tiny("llama"))
    logits = model(torch.tensor([expected.prompt])).logits[0, -1].detach()
    entries = json.loads(xrun("chat", QUESTION, *SHORT, "--json", "--logprobs", 2)[1])["logprobs"]
    best = [top["logprob"] for top in entries[0]["top_logprobs"]]
    assert best == pytest.approx(logits.log_softmax(0).topk(2).values.tolist(), abs=1e-3)
    code, _, err = xrun("chat", QUESTION, "--logprobs", 2)
    assert (code, "--json" in err) == (2, True)


def test_a_schema_that_is_cut_short_exits_with_5(xrun, tmp_path):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 50}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    code, out, err = xrun("chat", QUESTION, *SHORT, "--schema", path)
    assert (code, out.lstrip()[0], "Raise --max-tokens" in err) == (5, "[", True)


def test_an_endless_pipe_is_refused(xrun, monkeypatch):
    with Path("/dev/zero").open() as zeros:
        monkeypatch.setattr(sys, "stdin", zeros)
        code, _, err = xrun("chat")
    assert (code, "more than 8 MiB" in err) == (2, True)


def test_a_pipe_that_stays_open_gets_a_word(pipe, monkeypatch):
    warnings, terminal = [], Terminal()
    terminal.warn = lambda text: (warnings.append(text), pipe.write(b"late"), pipe.close())
    monkeypatch.setattr(stdin, "PATIENCE_S", 0)
    assert stdin.read_pipe(terminal, "utf-8") == "late"
    assert ["--no-stdin" in warning for warning in warnings] == [True]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_stop_id_ends_the_answer_unless_it_is_ignored(xrun, expect, copy, file):
    tokens = expect(QUESTION).tokens
    settings = json.loads((copy / file).read_text()) | {"eos_token_id": [tokens[3]]}
    (copy / file).write_text(json.dumps(settings))
    arguments = ("chat", QUESTION, *SHORT, "--json")
    assert tokens_of(xrun(*arguments, model=copy)) == tokens[: tokens.index(tokens[3]) + 1]
    assert tokens_of(xrun(*arguments, "--ignore-eos", model=copy)) == tokens


def test_no_part_of_a_stop_string_is_printed(xrun, expect):
    text = expect(QUESTION).text
    stop = text[len(text) // 2 : -1]
    code, out, _ = xrun("chat", QUESTION, *SHORT, "--stop", "never said", "--stop", stop)
    assert (code, out) == (0, text.partition(stop)[0] + "\n")


def test_a_seed_repeats_a_sampled_answer(xrun):
    arguments = ("chat", QUESTION, *SHORT, "--json", "--temperature", 2, "--seed")
    first, again, other = (tokens_of(xrun(*arguments, seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_a_long_prompt_is_refused_with_both_counts_before_loading(xrun, expect, monkeypatch):
    monkeypatch.setattr(Engine, "__init__", lambda *_: pytest.fail("weights were loaded"))
    code, out, err = xrun("chat", QUESTION * 5, "--max-model-len", 16, "--quiet")
    assert (code, out) == (2, "")
    assert f"{len(expect(QUESTION * 5).prompt)} tokens, and the context holds 16" in err


def test_an_exhausted_context_prints_the_answer_and_exits_with_5(xrun, expect):
    expected = expect(QUESTION)
    context = ("--max-model-len", len(expected.prompt) + 8)
    code, out, err = xrun("chat", QUESTION, *context)
    assert (code, out, "--max-model-len" in err) == (5, expected.text + "\n", True)
    assert xrun("chat", QUESTION, *context, *SHORT)[0] == 0


def test_a_model_that_cannot_run_exits_with_3(xrun, copy, tmp_path):
    unknown = edit_config(copy, model_type="mamba")
    for model, word in ((tmp_path / "absent", "absent"), (unknown, "mamba")):
        code, out, err = xrun("chat", QUESTION, model=model)
        assert (code, out, word in err, len(err.splitlines()) <= 2) == (3, "", True, True)


def test_non_finite_values_exit_with_4(xrun, copy):
    weights = load_file(copy / "model.safetensors")
    weights["model.norm.weight"][0] = float("nan")
    save_file(weights, copy / "nan")
    (copy / "nan").replace(copy / "model.safetensors")
    code, out, err = xrun("chat", QUESTION, "--json", "--quiet", model=copy)
    assert (code, json.loads(out)["finish_reason"], json.loads(out)["text"]) == (4, "error", "")
    assert err.startswith("error: ")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_full_and_closed_outputs(xrun, monkeypatch, flags):
    reader, writer = os.pipe()
    os.close(reader)
    with Path("/dev/full").open("w") as full, os.fdopen(writer, "w") as unread:
        cases = ((full, 4, "No space left"), (None, 4, "is closed"), (unread, 141, ""))
        for stream, exit_code, message in cases:
            monkeypatch.setattr(sys, "stdout", stream)
            code, _, err = xrun("chat", QUESTION, *SHORT, "--quiet", *flags)
            assert (code, message in err, bool(err)) == (exit_code, True, bool(message))


def test_a_broken_standard_error_costs_no_answer(xrun, expect, monkeypatch):
    with Path("/dev/full").open("w") as full:
        for stream in (full, None):
            monkeypatch.setattr(sys, "stderr", stream)
            assert xrun("chat", QUESTION, *SHORT)[:2] == (0, expect(QUESTION).text + "\n")


@pytest.mark.full
@pytest.mark.parametrize(
    ("ending", "exit_code"),
    [("| head -c 1", 141), ("> /dev/full", 4), (">&-", 4), ("--max-tokens 3 2>&- <&-", 0)],
)
def test_the_exit_code_survives_pythons_shutdown(tiny, ending, exit_code):
    line = f'LC_ALL=C "$0" -m xrun chat -m "$1" café --ignore-eos --quiet {ending}'
    command = ["bash", "-o", "pipefail", "-c", line, sys.executable, tiny("llama")]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (exit_code, exit_code == 4)
