"""The output file: what an interruption leaves, what resuming accepts, and what is protected."""

import fcntl
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.batch.lines import by_id, numbered, texts
from tests.support import exports
from xrun.answer.answer import Answer
from xrun.batch.results import settings_digest
from xrun.batch.rows import digest
from xrun.engine.engine import Engine
from xrun.prompt.encoder import PromptEncoder
from xrun.settings import Settings

OUT = Path("out.jsonl")
JOB = ("-o", OUT, "--max-tokens", 2)
ROWS = numbered(4)


@pytest.fixture
def whole(batch):
    assert batch(ROWS, *JOB)[0] == 0
    return OUT.read_bytes()


@pytest.mark.parametrize(
    ("owner", "name"), [(PromptEncoder, "prepare"), (Answer, "_record_progress")]
)
def test_a_bug_of_ours_is_no_bad_row(batch, monkeypatch, owner, name):
    real, calls = getattr(owner, name), []

    def fail_once(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise TypeError("a bug")
        return real(*arguments)

    monkeypatch.setattr(owner, name, fail_once)
    code, _, err = batch(ROWS, *JOB)
    assert (code, "Unexpected TypeError" in err) == (4, True)
    assert batch(ROWS, *JOB, "--resume")[0] == 0
    assert [line["error"] for line in by_id(OUT.read_text()).values()] == [None] * len(ROWS)


def test_an_interrupted_batch_keeps_its_results_and_resumes(batch, expect, monkeypatch):
    step = Engine.step

    def step_until_two_are_saved(self, ahead):
        if OUT.read_text().count("\n") == 2:
            raise KeyboardInterrupt
        return step(self, ahead)

    rows = ["bad", *ROWS]
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", step_until_two_are_saved)
        code, _, err = batch(rows, *JOB, "--max-num-seqs", 1)
    assert (code, "2 rows saved. Add --resume" in err) == (130, True)
    saved = OUT.read_text()
    code, _, err = batch(rows, *JOB, "--resume")
    assert (code, "1 of 5 rows failed" in err) == (5, True)
    assert OUT.read_text().startswith(saved)
    assert texts(OUT.read_text().partition("\n")[2]) == {
        row["custom_id"]: expect(row["prompt"], count=2).text for row in ROWS
    }


def test_any_torn_end_is_mended(batch, whole):
    end = whole.index(b"\n")
    for left in (whole[:9], whole[:end], whole[: end + 50], whole[: end + 1] + b"\0" * 99, whole):
        OUT.write_bytes(left)
        assert batch(ROWS, *JOB, "--resume")[0] == 0
        assert texts(OUT.read_text()) == texts(whole.decode())


def test_a_copy_of_the_model_and_another_encoding_are_the_same_job(xrun, whole, tiny):
    OUT.write_bytes(whole[:-700])
    Path("in.json").write_text(json.dumps(ROWS, indent=1), encoding="utf-16")
    model = shutil.copytree(tiny("llama"), "copy", copy_function=shutil.copy)
    assert xrun("batch", "-i", "in.json", *JOB, "--resume", "--batch-size", 2, model=model)[0] == 0
    assert texts(OUT.read_text()) == texts(whole.decode())


def test_another_job_is_refused_and_the_file_is_left_alone(batch, whole, tiny):
    OUT.write_bytes(left := whole[:-100])
    edited = {"custom_id": "r0", "prompt": "Other"}
    (template := OUT.with_name("other.jinja")).write_text("{{ messages[-1].content }}")
    for rows, arguments, model, words in [
        ([edited, *ROWS[1:]], [], None, "Line 1 differs"),
        (ROWS[:2], [], None, "rows are missing"),
        (numbered(5), [], None, "input that has changed"),
        (ROWS, ["--temperature", 1], None, "other generation options"),
        (ROWS, ["--shard", "1/2"], None, "another --shard"),
        (ROWS, ["--quantization", "int8"], None, "another model"),
        (ROWS, ["--head-dtype", "int8"], None, "another model"),
        (ROWS, ["--chat-template", template], None, "chat template"),
        (ROWS, [], tiny("llama", seed=1), "another model's weights"),
    ]:
        code, _, err = batch(rows, *JOB, "--resume", *arguments, model=model)
        assert (code, OUT.read_bytes()) == (2, left)
        assert words in err
    newer = whole.replace(b'"version": 1', b'"version": 2')
    for left, words in [
        (newer, "newer xrun"),
        (b"notes", "not a result"),
        (b'{"prompt": "Hi"}', "not a result"),
        (whole.replace(b"\n", b"\n{\n", 1), "Line 2 of out.jsonl is damaged"),
    ]:
        OUT.write_bytes(left)
        code, _, err = batch(ROWS, *JOB, "--resume")
        assert (code, OUT.read_bytes()) == (2, left)
        assert words in err


def test_a_piped_job_resumes_and_is_checked_first(xrun, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def piped(rows):
        reader, writer = os.pipe()
        with os.fdopen(writer, "w") as sink:
            sink.write("\n".join(map(json.dumps, rows)))
        with os.fdopen(reader) as source:
            monkeypatch.setattr(sys, "stdin", source)
            return xrun("batch", *JOB, "--resume")[0]

    assert piped(ROWS) == 0
    OUT.write_text(left := OUT.read_text().partition("\n")[2])
    assert (piped([*ROWS[:3], {"prompt": "Other"}]), OUT.read_text()) == (2, left)
    assert (piped(ROWS), len(by_id(OUT.read_text()))) == (0, 4)


def test_an_existing_output_is_replaced_only_when_asked_and_the_run_starts(batch):
    OUT.write_text("precious\n" * 999)
    code, _, err = batch(ROWS, *JOB)
    assert (code, "--resume" in err) == (2, True)
    assert batch(ROWS, *JOB, "--overwrite", model="./none")[0] == 3
    with OUT.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run is writing" in batch(ROWS, *JOB, "--overwrite")[2]
    assert OUT.read_text() == "precious\n" * 999
    assert (batch(ROWS, *JOB, "--overwrite")[0], len(by_id(OUT.read_text()))) == (0, 4)


def test_the_input_is_never_the_output(batch, xrun, monkeypatch):
    OUT.symlink_to("in.jsonl")
    refusals = [batch(ROWS, *JOB, "--overwrite")]
    refusals.append(xrun("batch", "--prompt", "Sum up", "in.jsonl", *JOB, "--overwrite"))
    with OUT.open("a") as appended, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", appended)
        refusals.append(batch(ROWS))
    assert [(code, "also the input" in err) for code, _, err in refusals] == [(2, True)] * 3
    assert list(map(json.loads, OUT.read_text().splitlines())) == ROWS


def test_a_full_disk_exits_with_4_and_a_closed_pipe_with_141(batch, monkeypatch):
    code, _, err = batch(ROWS, *JOB, "-o", "/dev/full")
    assert (code, "No space left" in err) == (4, True)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        assert batch(ROWS, "--max-tokens", 1)[0] == 141


def test_stored_digests_keep_their_meaning():
    """`printf '[null, [["seed", 1]]]' | sha256sum` gives the second."""
    assert digest("é") == "abc3932c9ec58f04"
    assert settings_digest(Settings(seed=1, stop=[]), None) == "68c1354daff4455d"


def test_a_job_that_began_when_int4_meant_group_128_goes_on_so(batch):
    job = (*JOB, "-q", "int4", "--backend", "torch")
    assert batch(ROWS, *job, "--group-size", 128)[0] == 0
    first = OUT.read_text().splitlines(keepends=True)[0]
    OUT.write_text(first)
    assert batch(ROWS, *job, "--resume")[0] == 0
    began = json.loads(first)["xrun"]["model"]
    assert [json.loads(x)["xrun"]["model"] for x in OUT.read_text().splitlines()] == [began] * 4
    assert batch(ROWS, *job, "--overwrite")[0] == 0
    assert began not in OUT.read_text()


def test_a_job_that_began_with_a_16_bit_head_keeps_it(batch, tiny, tmp_path):
    source = tiny("qwen3", tie_word_embeddings=False)
    folder, _ = exports.compressed(source, tmp_path / "int4", preset="W4A16")
    job = (*JOB, "--dtype", "bfloat16", "--backend", "torch")
    assert batch(ROWS, *job, "--head-dtype", "stored", model=folder)[0] == 0
    first = OUT.read_text().splitlines(keepends=True)[0]
    OUT.write_text(first)
    code, _, err = batch(ROWS, *job, "--resume", model=folder)
    assert (code, "began with --head-dtype stored" in err) == (0, True)
    began = json.loads(first)["xrun"]["model"]
    assert [json.loads(x)["xrun"]["model"] for x in OUT.read_text().splitlines()] == [began] * 4
    assert batch(ROWS, *job, "--overwrite", model=folder)[0] == 0
    assert began not in OUT.read_text()
    OUT.write_text(OUT.read_text().splitlines(keepends=True)[0])
    code, _, err = batch(ROWS, *job, "--dtype", "float32", "--resume", model=folder)
    assert (code, "began with --head-dtype int8" in err) == (0, True)


def test_a_job_that_began_with_greedy_defaults_keeps_them(batch, tiny, tmp_path):
    """The checkpoint says nothing about sampling. Older lines do not say what that meant."""
    folder = shutil.copytree(tiny("llama"), tmp_path / "silent")
    (folder / "generation_config.json").unlink()
    job = ("-m", folder, "-o", OUT, "--max-tokens", 12, "--seed", 1)

    def answers(*arguments):
        assert batch(ROWS, *job, *arguments)[0] == 0
        return texts(OUT.read_text())

    def keep_first_line(*dropped):
        line = json.loads(OUT.read_text().splitlines()[0])
        line["xrun"] = {key: value for key, value in line["xrun"].items() if key not in dropped}
        OUT.write_text(json.dumps(line) + "\n")
        return line["custom_id"]

    greedy, sampled = answers("--temperature", 0), answers("--overwrite")
    assert all(greedy[key] != sampled[key] for key in greedy)
    keep_first_line()
    assert answers("--resume") == sampled
    first = keep_first_line("default_sampling")
    assert answers("--resume") == greedy | {first: sampled[first]}
