"""What rows ask, and the lines that answer them."""

import json
import os
import sys
import threading
from pathlib import Path

import pytest

from tests.batch.lines import by_id, choice, numbered, texts
from xrun import api
from xrun.batch.rows import json_rows, read_request
from xrun.engine.runner import Runner
from xrun.io.json_entries import Entry
from xrun.settings import Settings

TOOL = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}


def user(text):
    return [{"role": "user", "content": text}]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


@pytest.fixture
def widths(monkeypatch):
    """The number of rows in each decode step."""
    seen, run = [], Runner.run

    def counting(runner, batch, *rest):
        seen.append(len(batch.decoding))
        return run(runner, batch, *rest)

    monkeypatch.setattr(Runner, "run", counting)
    return seen


def test_each_form_of_row_gets_the_answer_of_transformers(batch, expect):
    body = {"model": "any", "messages": user("One"), "max_completion_tokens": 3}
    rows = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        "",
        {"prompt": "Two", "label": "x"},
        {"messages": [{"role": "system", "content": "Own"}, *user("Three")], "custom_id": 7},
    ]
    code, out, err = batch(rows, "--max-tokens", 5, "--system", "Shared")
    first = expect("One", count=3, system="Shared")
    assert texts(out) == {
        "a": first.text,
        "3": expect("Two", count=5, system="Shared").text,
        7: expect("Three", count=5, system="Own").text,
    }
    line = by_id(out)["a"]
    assert (code, line["error"], line["response"]["status_code"]) == (0, None, 200)
    assert (line["xrun"]["version"], line["xrun"]["row"]) == (1, 1)
    assert line["response"]["body"]["usage"]["total_tokens"] == len(first.prompt) + 3
    assert choice(line)["finish_reason"] == "length"
    assert "cut 3 rows short" in err
    assert "Line 3: ignoring the key 'label'" in err


def test_sampling_schemas_and_logprobs_differ_by_row(batch, expect):
    hot = {"prompt": "Hi", "temperature": 5, "seed": 1}
    rows = [
        {"prompt": "Hi", "logprobs": True, "top_logprobs": 2},
        hot,
        hot,
        {"prompt": "Hi", "response_format": schema_format({"enum": [12]}), "think": False},
        {"prompt": "Hi", "response_format": schema_format({"const": "a b" * 20}), "think": False},
    ]
    code, out, _ = batch(rows, "--max-tokens", 8)
    found, lines = texts(out), by_id(out)
    assert found["1"] == expect("Hi").text != found["2"] == found["3"]
    assert [len(each["top_logprobs"]) for each in choice(lines["1"])["logprobs"]["content"]] == [
        2
    ] * 8
    assert choice(lines["2"])["logprobs"] is None
    assert (json.loads(found["4"]), lines["4"]["error"]) == (12, None)
    assert (code, lines["5"]["error"]["code"]) == (5, "schema_incomplete")


@pytest.mark.parametrize(
    ("options", "row", "expected"),
    [
        ({}, {"temperature": None}, {"max_tokens": 2048, "temperature": None}),
        ({"override_generation_config": {"max_new_tokens": 9}}, {}, {"token_limit": 9}),
        ({}, {"tools": [TOOL], "tool_choice": "none"}, {"tools": [TOOL], "tool_choice": "none"}),
        ({"thinking_budget": 9}, {"thinking_token_budget": 0}, {"thinking_budget": 0}),
        ({}, {"thinking_budget": 4, "parallel_tool_calls": False}, {"one_call": True}),
        ({"tools": [TOOL]}, {"tool_choice": TOOL}, {"needs_call": True, "one_call": True}),
        ({"tools": [TOOL]}, {"tools": []}, {"tools": None}),
        ({"schema": {"enum": [1]}}, {"response_format": {"type": "text"}}, {"schema": None}),
        ({}, {"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        ({"logprobs": 3}, {"logprobs": False}, {"logprobs": None}),
        (
            {"think": True, "chat_template_kwargs": {"a": 1}},
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"template_variables": {"a": 1, "enable_thinking": False}},
        ),
    ],
)
def test_a_row_wins_over_the_options(options, row, expected):
    settings = read_request({"prompt": "Hi", **row}, Settings(**options)).settings
    assert {name: getattr(settings, name) for name in expected} == expected


BAD = [
    ('{"prompt": "cut', "not valid JSON"),
    ("[1]", "not a JSON object"),
    ({}, "prompt or messages"),
    ({"body": 3}, "body must be"),
    ({"prompt": " "}, "empty"),
    ({"prompt": ["a"]}, "prompt must be"),
    ({"prompt": "\ud83d"}, "surrogate"),
    ({"prompt": "xq " * 100}, "tokens"),
    ({"prompt": "a", "custom_id": []}, "custom_id must"),
    ({"prompt": "a", "top_p": "high"}, ": top_p must"),
    ({"prompt": "a", "stop": 5}, "stop must"),
    ({"prompt": "a", "n": 129}, "n must"),
    ({"prompt": "a", "best_of": 2}, "best_of is not supported"),
    ({"prompt": "a", "echo": True}, "echo is not supported"),
    ({"prompt": [5, 10**6]}, "The prompt holds 1000000"),
    ({"prompt": [5, True]}, "The prompt holds True"),
    ({"prompt": [5], "system": "a"}, "no chat template"),
    ({"prompt": [[5]] * 65, "n": 2, "url": "/v1/completions"}, "128 choices"),
    ({"prompt": "a", "logit_bias": {"the": 1}}, "logit_bias takes token ids"),
    ({"prompt": "a", "logit_bias": {"5": 101}}, "value of logit_bias must"),
    ({"prompt": "a", "logit_bias": {"999999": 1}}, "logit_bias holds 999999"),
    ({"prompt": "a", "stop_token_ids": [-1]}, "stop_token_ids holds -1"),
    ({"prompt": "a", "min_tokens": 3, "max_tokens": 2}, "min_tokens is above max_tokens"),
    ({"prompt": "a", "url": "/v1/embeddings"}, "url"),
    ({"prompt": "a", "response_format": {"type": "xml"}}, "response_format"),
    ({"prompt": "a", "response_format": schema_format({"type": "nothing"})}, "chema"),
    ({"prompt": "a", "tools": [3]}, "ool"),
    ({"messages": [{"content": "a"}]}, "no role"),
]


def test_bad_rows_get_error_lines_and_the_rest_go_on(batch, expect):
    rows = [*(row for row, _ in BAD), {"prompt": "Good", "custom_id": "\ud83d\u2028"}]
    code, out, err = batch(rows, "--max-tokens", 2, "--max-model-len", 128)
    lines = by_id(out)
    assert choice(lines.pop("\ud83d\u2028"))["message"]["content"] == expect("Good", count=2).text
    for number, (_, words) in enumerate(BAD, 1):
        assert lines[str(number)]["response"] is None
        assert lines[str(number)]["error"]["message"].startswith(f"Line {number}")
        assert words in lines[str(number)]["error"]["message"]
    assert (code, f"{len(BAD)} of {len(rows)} rows failed" in err) == (5, True)


def test_a_dry_run_finds_the_same_rows_without_weights_or_output(batch, monkeypatch):
    monkeypatch.setattr(api, "Engine", None)
    rows = [*(row for row, _ in BAD), *numbered(1) * 2]
    code, out, err = batch(rows, "--dry-run", "-o", "out.jsonl", "--max-model-len", 128)
    assert (code, out, Path("out.jsonl").exists()) == (5, "", False)
    assert err.count("warning: Line") == len(BAD) + 1
    assert "an earlier row has this custom_id" in err
    assert batch(numbered(2), "--dry-run")[0] == 0


def test_an_exhausted_context_keeps_its_text_and_counts_as_failed(batch, expect):
    context = len(expect("Hi").prompt) + 3
    code, out, _ = batch([{"prompt": "Hi"}], "--max-model-len", context)
    assert (code, by_id(out)["1"]["error"]["code"]) == (5, "context_exhausted")
    assert texts(out) == {"1": expect("Hi", count=3).text}


def test_a_prompt_is_asked_of_each_file(xrun, expect, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.md").write_bytes("Café\r\nnoir\r\n".encode("utf-16"))
    Path("b.png").write_bytes(b"\x89PNG\r\n")
    code, out, _ = xrun("batch", "--prompt", "Sum up", "a.md", "b.png", "c", "--max-tokens", 4)
    lines = by_id(out)
    assert choice(lines["a.md"])["message"]["content"] == (
        expect("Café\nnoir\n\nSum up", count=4).text
    )
    assert "b.png is damaged" in lines["b.png"]["error"]["message"]
    assert (code, lines["c"]["error"]["code"]) == (5, "invalid_file")


@pytest.mark.parametrize("indices", [(0, 1, 2), pytest.param((1, 2, 3), marks=pytest.mark.full)])
def test_shards_cover_each_row_once(batch, indices):
    parts = [batch(numbered(7), "--max-tokens", 1, "--shard", f"{i}/3")[1] for i in indices]
    assert sorted(by_id("".join(parts))) == [f"r{n}" for n in range(7)]
    assert sorted(by_id(parts[indices.index(1)])) == ["r0", "r3", "r6"]


def test_short_rows_fill_every_slot_with_default_options(batch, tiny, expect, widths):
    model = tiny("llama", max_position_embeddings=2**17)
    rows = [{"prompt": "Hi", "stop": expect("Hi", count=4).text}] * 20
    assert batch(rows, model=model)[0] == 0
    assert max(widths) == 16


@pytest.mark.full
def test_a_small_cache_fills_every_slot_and_changes_no_answer(batch, expect, monkeypatch, widths):
    rows = [{"prompt": "Hi", "stop": expect("Hi", count=4).text}] * 4
    rows.append({"prompt": "Hi", "max_tokens": 90, "temperature": 0.5, "seed": 3})
    options = ("--max-num-seqs", 4, "--max-model-len", 384, "--block-size", 16)
    roomy = batch(rows, *options)[1]
    plan = api.plan_checkpoint
    monkeypatch.setattr(api, "plan_checkpoint", lambda *given: plan(*given).with_cache(pages=24))
    widths.clear()
    tight = batch(rows, *options)[1]
    assert max(widths) == 4
    assert texts(tight) == texts(roomy)
    assert by_id(tight)["5"]["response"]["body"]["usage"]["completion_tokens"] == 90


def test_a_piped_row_is_answered_before_the_next_arrives(xrun, monkeypatch, tmp_path):
    reader, writer = os.pipe()
    os.mkfifo(output := tmp_path / "out")
    answered = []

    def converse():
        with output.open() as results, os.fdopen(writer, "w") as rows:
            for row in numbered(3):
                print(json.dumps(row), file=rows, flush=True)
                answered.append(json.loads(results.readline())["custom_id"])

    thread = threading.Thread(target=converse, daemon=True)
    thread.start()
    with os.fdopen(reader) as source:
        monkeypatch.setattr(sys, "stdin", source)
        assert xrun("batch", "-i", "-", "-o", output, "--max-tokens", 2)[0] == 0
    thread.join()
    assert answered == ["r0", "r1", "r2"]


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        (["y"] * 5000, [], "no JSON object"),
        ([""], [], "no rows"),
        (["\0\1\2"], [], "in.jsonl holds binary"),
        ([{}], ["--shard", "4/3"], "--shard takes"),
        ([{}], ["--prompt", "Sum up"], "--prompt takes files"),
        ([{}], ["a.md"], "--prompt TEXT"),
        ([{}], ["-i", "missing"], "missing cannot be read"),
        ([{}], ["-o", "missing/out"], "Cannot write"),
        ([{}], ["-o", "-", "--resume"], "Name it with -o"),
    ],
)
def test_a_hopeless_job_is_refused_before_the_model_is_opened(batch, rows, arguments, words):
    code, out, err = batch(rows, "-o", "out.jsonl", *arguments, model="./none")
    assert (code, out, Path("out.jsonl").exists()) == (2, "", False)
    assert words in err


def test_a_row_with_nan_keeps_its_id():
    entry = Entry("Line 6", 6, '{"custom_id": "f", "prompt": "Hi", "temperature": NaN}')
    (row,) = json_rows([entry], "in.jsonl")
    assert (row.custom_id, row.problem.code) == ("f", "invalid_json")
