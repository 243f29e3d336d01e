"""Command lines whose output is pinned. Each runs in an empty working folder."""

import io
import json
import os
import shlex
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import torch

from tests.release.scripted import FILES, TOOLS
from tests.support.tiny import CORPUS, write_tiny
from xrun.cli.main import main

NGRAM = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""
LOAD = "--dataset random --num-prompts 2 --input-len 9 --output-len 30 --ignore-eos"
# Each of these options goes into a digest that `xrun batch --resume` compares.
JOB = (
    "-q int8 --system 'Be brief.' --max-tokens 40 --temperature 0 --top-k 5 --seed 7 --stop END "
    """--repetition-penalty 1 --no-think --default-chat-template-kwargs '{"b": 1, "a": true}'"""
)


def released(name):
    return json.loads((FILES / f"{name}.json").read_text())


def with_the_config_file(model):
    """What the preset of files/config.toml does to a plan and to a prompt."""
    if not Path("scripted").exists():
        Path("scripted").symlink_to(model)
    with mock.patch.dict(os.environ, XRUN_CONFIG=str(shutil.copy(FILES / "config.toml", "."))):
        (plan,) = run("plan --json", "small")
        (chat,) = run("chat --json --no-stdin --keep-alive 0 --seed 1 Hi", "small")
    return {
        "plan": {key: plan[key] for key in ("max_model_len", "max_num_seqs", "quantization")},
        "speculation": chat["speculation"]["method"],
        "prompt_tokens": chat["usage"]["prompt_tokens"],
        "text": chat["text"],
    }


def call(*words):
    """The exit code, and what went to each stream."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        code = main(words)
    return code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


def run(line, model=None, code=0):
    """The objects that a command prints."""
    command, *words = shlex.split(line)
    engine = ["-m", str(model), "--backend", "torch", "--device", "cpu"] if model else []
    found, out, err = call(command, *engine, *words)
    assert found == code, err
    return lines_of(out)


def write_tools():
    Path("tools.json").write_text(json.dumps(TOOLS))
    return "--tools tools.json"


def batch_of(rows, model, code=0):
    Path("in.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in rows))
    return run("batch -i in.jsonl", model, code)


def batch_envelope(model):
    body = {"messages": [{"role": "user", "content": "Rain?"}], "tools": TOOLS}
    body |= {"model": "any", "logprobs": True, "top_logprobs": 2}
    row = {"custom_id": 7, "method": "POST", "url": "/v1/chat/completions", "body": body}
    return batch_of([row], model)


def batch_errors(model):
    row = {"custom_id": "a", "prompt": "Hi", "max_tokens": 2}
    return batch_of([row, row, "{torn", {"prompt": "Hi", "temperature": -1}], model, code=5)


def evaluation(model):
    Path("text").write_text(CORPUS)
    changes = "-q int8 --against unquantized --also kv-cache-dtype=fp8"
    return run(f"eval --json --text text --window 64 --max-tokens 100 {changes}", model)


def cache(model):
    with mock.patch.dict(os.environ, XRUN_CACHE=str(Path("cache").resolve())):
        run("chat --json --no-stdin -q int8 Hi", model)
        return run("cache --json") + run("cache clear --json")


def saved_bench(model):
    run(f"bench {LOAD} --json --save-detailed --result-filename saved.json", model)
    return [json.loads(Path("saved.json").read_text())]


def profile(_):
    model = write_tiny("llama", "llama", dtype=torch.bfloat16)
    return run(f"bench {LOAD} --json --profile --backend sycl", model)


OUTPUTS = {
    "chat": lambda model: run("chat --json --no-stdin Hi", model),
    "chat with logprobs and drafts": lambda model: run(
        f"chat --json --no-stdin --logprobs 2 {NGRAM} --ignore-eos --max-tokens 30 Hi", model
    ),
    "chat with a call": lambda model: run(f"chat --json --no-stdin {write_tools()} Hi", model),
    "call on its own line": lambda model: run(f"chat --no-stdin {write_tools()} Hi", model),
    "plan": lambda model: run("plan --json", model),
    "plan for a card": lambda model: run(
        f"plan --json --backend sycl --device auto --card b60 -q int4 --vision {NGRAM}", model
    ),
    "doctor": lambda _: run("doctor --json --device cpu"),
    "doctor with ranks": lambda _: run("doctor --json --device cpu -tp 2"),
    "eval": evaluation,
    "cache": cache,
    "batch": lambda model: batch_of([{"prompt": "Hi"}], model),
    "batch envelope": batch_envelope,
    "batch errors": batch_errors,
    "bench": lambda model: run(f"bench {LOAD} --json", model),
    "bench with drafts": lambda model: run(f"bench {LOAD} --json {NGRAM} --net-gain", model),
    "bench with a profile": profile,
    "bench saved": saved_bench,
}


def key_types(value, path="$"):
    """Each (path, type) in a JSON value. A list's elements share a path."""
    yield path, "null" if value is None else type(value).__name__
    if isinstance(value, dict):
        for key, each in value.items():
            yield from key_types(each, f"{path}.{'*' if path.endswith('weight_formats') else key}")
    elif isinstance(value, list):
        for each in value:
            yield from key_types(each, f"{path}[]")


def schema_of(objects):
    found = {}
    for path, kind in sorted({pair for each in objects for pair in key_types(each)}):
        found.setdefault(path, []).append(kind)
    return found
