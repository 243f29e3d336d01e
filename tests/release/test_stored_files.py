"""Files that the release wrote open whole, and can be continued."""

import json
import shutil
from pathlib import Path

import xrun
from tests.release.commands import JOB, LOAD, lines_of, released, run, schema_of, write_tools
from tests.release.scripted import ANSWER, FILES, TOOLS


def test_a_session_goes_on(scripted):
    """It has a system message, an image, reasoning, and a call that waits for its result."""
    shutil.copy(FILES / "session.json", ".")
    result = f"{write_tools()} --tool-result 'Rain, 9 °C'"
    (answer,) = run(f"chat --json --no-stdin --session session.json {result}", scripted)
    prompt = released("session_prompt")
    assert (answer["text"], answer["usage"]["prompt_tokens"]) == (ANSWER, len(prompt))
    messages = json.loads(Path("session.json").read_text())["messages"]
    assert messages[:-2] == released("session")["messages"]
    for now, then in zip(messages, released("session_continued")["messages"], strict=True):
        assert then.items() <= now.items()
    assert xrun.load(scripted, backend="torch").encode(messages[:-1], tools=TOOLS) == prompt


def resume(model, code, options=JOB):
    shutil.copy(FILES / "batch_torn.jsonl", "out.jsonl")
    run(f"batch -i in.jsonl -o out.jsonl --resume {options}", model, code)
    return Path("out.jsonl").read_text()


def test_a_batch_with_a_torn_line_is_completed(scripted):
    """One of its finished rows failed, which still sets the exit code."""
    shutil.copy(FILES / "batch_input.jsonl", "in.jsonl")
    whole, _, torn = (FILES / "batch_torn.jsonl").read_text().rpartition("\n")
    assert (len(lines_of(whole)), '"torn"' in torn) == (3, True)
    text = resume(scripted, code=5)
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


def test_another_job_is_still_refused(scripted):
    rows, before = ((FILES / f"batch_{x}.jsonl").read_text() for x in ("input", "torn"))
    Path("in.jsonl").write_text(rows)
    for change in ("--seed 8", "-q int4"):
        assert resume(scripted, 2, f"{JOB} {change}") == before
    Path("in.jsonl").write_text(rows.replace("Café", "Tea"))
    assert resume(scripted, 2) == before


def test_bench_results_gain_a_line(scripted):
    before = Path(shutil.copy(FILES / "bench.jsonl", ".")).read_text()
    run(f"bench {LOAD} --json --append-result --result-filename bench.jsonl", scripted)
    text = Path("bench.jsonl").read_text()
    assert text.startswith(before)
    first, _, added = lines_of(text)
    assert schema_of([first]).keys() <= schema_of([added]).keys()
    assert (added["completed"], added["total_output_tokens"]) == (2, 60)
