"""Files that each release wrote open whole, and can be continued."""

import json
import shutil
from pathlib import Path

import pytest

import xrun
from tests.release.commands import (
    JOB,
    LOAD,
    lines_of,
    released,
    run,
    schema_of,
    with_the_config_file,
    write_tools,
)
from tests.release.scripted import ANSWER, FILES, TOOLS


@pytest.fixture(params=["e52e45f", "82ae382"])
def release(request):
    return request.param


def test_a_config_file_has_the_effect_that_it_had(scripted):
    assert with_the_config_file(scripted) == released("82ae382/config_effect")


def test_a_session_goes_on(scripted, release):
    """The session has a system message, an image, reasoning, and a call with no result yet."""
    shutil.copy(FILES / release / "session.json", ".")
    result = f"{write_tools()} --tool-result 'Rain, 9 °C'"
    (answer,) = run(f"chat --json --no-stdin --session session.json {result}", scripted)
    prompt = released(f"{release}/session_prompt")
    assert (answer["text"], answer["usage"]["prompt_tokens"]) == (ANSWER, len(prompt))
    messages = json.loads(Path("session.json").read_text())["messages"]
    assert messages[:-2] == released(f"{release}/session")["messages"]
    for now, then in zip(
        messages, released(f"{release}/session_continued")["messages"], strict=True
    ):
        assert then.items() <= now.items()
    assert xrun.load(scripted, backend="torch").encode(messages[:-1], tools=TOOLS) == prompt


def resume(model, release, code, options=JOB):
    shutil.copy(FILES / release / "batch_torn.jsonl", "out.jsonl")
    run(f"batch -i in.jsonl -o out.jsonl --resume {options}", model, code)
    return Path("out.jsonl").read_text()


def test_a_batch_with_a_torn_line_is_completed(scripted, release):
    """One of the finished rows failed, which still sets the exit code."""
    shutil.copy(FILES / "batch_input.jsonl", "in.jsonl")
    whole, _, torn = (FILES / release / "batch_torn.jsonl").read_text().rpartition("\n")
    assert (len(lines_of(whole)), '"torn"' in torn) == (3, True)
    text = resume(scripted, release, code=5)
    assert text.startswith(whole + "\n")
    added = [
        (line["xrun"]["row"], line["custom_id"], line["response"]["body"]["choices"][0]["message"])
        for line in lines_of(text)[3:]
    ]
    assert sorted((row, name, message["content"]) for row, name, message in added) == [
        (4, "torn", "It is"),
        (5, 5, ANSWER),
    ]
    run(f"batch -i in.jsonl -o out.jsonl --resume {JOB}", scripted, code=5)
    assert Path("out.jsonl").read_text() == text


def test_another_job_is_still_refused(scripted, release):
    rows = (FILES / "batch_input.jsonl").read_text()
    before = (FILES / release / "batch_torn.jsonl").read_text()
    Path("in.jsonl").write_text(rows)
    for change in ("--seed 8", "-q int4"):
        assert resume(scripted, release, 2, f"{JOB} {change}") == before
    Path("in.jsonl").write_text(rows.replace("Café", "Tea"))
    assert resume(scripted, release, 2) == before


def test_bench_results_gain_a_line(scripted, release):
    before = Path(shutil.copy(FILES / release / "bench.jsonl", ".")).read_text()
    run(f"bench {LOAD} --json --append-result --result-filename bench.jsonl", scripted)
    text = Path("bench.jsonl").read_text()
    assert text.startswith(before)
    first, _, added = lines_of(text)
    assert schema_of([first]).keys() <= schema_of([added]).keys()
    assert (added["completed"], added["total_output_tokens"]) == (2, 60)
