"""The example runs on a real Ray cluster. Only `make test-clients` collects this file."""

import json
import os

from transformers import AutoTokenizer

from tests.clients.running import CLIENTS, OFFLINE, run
from tests.engine.distributed.conftest import ROOT
from tests.support.oracle import reference_tokens


def test_two_workers_give_transformers_answers(tiny, tmp_path):
    folder, prompts = tiny("llama"), [f"Count {number}" for number in range(6)]
    rows = [{"id": at, "prompt": x} for at, x in enumerate([*prompts, "sky " * 5000])]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["in.jsonl", "out", "--model", folder, "--workers", 2, "--max-tokens", 6, "--cpu"]
    # Ray listens on every address, and its workers find xrun through the path.
    variables = {"PYTHONPATH": str(ROOT), "RAY_USAGE_STATS_ENABLED": "0"}
    example = [CLIENTS / "bin/python", ROOT / "examples/ray_batch.py"]
    run(tmp_path, *OFFLINE, *example, *words, env=os.environ | variables)
    lines = (line for path in tmp_path.glob("out/*") for line in path.read_bytes().splitlines())
    *found, refused = sorted(map(json.loads, lines), key=lambda row: row["id"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for row, prompt in zip(found, prompts, strict=True):
        chat = [{"role": "user", "content": prompt}]
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.decode(reference_tokens(folder, tokens, 6), skip_special_tokens=True)
        assert (row["answer"], row["error"]) == (answer, "")
    assert "context" in refused["error"]
