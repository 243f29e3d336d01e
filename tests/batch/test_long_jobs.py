"""Real processes: killed and resumed, and their memory over many rows."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.batch.lines import by_id, numbered, texts
from xrun.answer.answer import Answer
from xrun.batch.rows import Row
from xrun.cli.batch_report import BatchReport


def job(folder, count):
    source, output = folder / f"in{count}.jsonl", folder / f"out{count}.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in numbered(count)))
    return output, ["-i", source, "-o", output, "--max-tokens", 1, "--resume", "--quiet"]


def start(model, arguments, backend):
    command = [sys.executable, "-m", "xrun", "batch", "-m", model, "--backend", backend, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, env=environment)


@pytest.mark.full  # test_resume.py has an interrupt and torn lines, without a second process.
@pytest.mark.parametrize(("count", "kills"), [(100, 1), (2000, 3)])
def test_a_killed_batch_resumes_with_each_id_once(xrun, tiny, expect, tmp_path, count, kills):
    model, backend = tiny("llama"), "sycl" if kills > 1 else "torch"
    output, arguments = job(tmp_path, count)
    output.touch()
    for lines in sorted(random.Random(count).sample(range(1, count * 2 // 3), kills)):
        with start(model, arguments, backend) as process:
            while output.read_bytes().count(b"\n") < lines and process.poll() is None:
                time.sleep(0.01)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    saved = output.read_text().rpartition("\n")[0]
    assert 0 < len(by_id(saved)) < count
    assert xrun("batch", *arguments, "--backend", backend)[0] == 0
    assert output.read_text().startswith(saved)
    found = texts(output.read_text())
    assert found.keys() == {f"r{n}" for n in range(count)}
    for n in (0, count // 2, count - 1):
        assert found[f"r{n}"] == expect(f"Count {n}", count=1).text


def test_only_the_rows_in_slots_are_held(batch, monkeypatch):
    count, held, results = BatchReport.count, Counter(), []

    def census(self, *result):
        count(self, *result)
        results.append(None)
        if len(results) == 20:
            # In one call: another thread fails if its half-built tuple is in a list meanwhile.
            held.update(list(map(type, gc.get_objects())))

    gc.collect()
    monkeypatch.setattr(BatchReport, "count", census)
    assert batch(numbered(40), "--max-tokens", 1, "--max-num-seqs", 2)[0] == 0
    assert 0 < held[Row] <= 6
    assert 0 < held[Answer] <= 4


@pytest.mark.full
def test_more_rows_take_no_more_memory_but_for_their_ids(tiny, tmp_path):
    import psutil

    (output, arguments), samples = job(tmp_path, 30_000), []
    with start(tiny("llama"), arguments, "sycl") as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            if output.exists():
                memory = watched.memory_info()  # Libraries' pages come and go.
                samples.append((output.read_bytes().count(b"\n"), memory.rss - memory.shared))
            time.sleep(0.2)
    assert (process.returncode, len(by_id(output.read_text()))) == (0, 30_000)
    # By then the caches of prefixes and of the tokenizer's words are full.
    first, *later = (size for rows, size in samples if rows >= 12_000)
    # An id takes about 200 bytes in a set. The rest is an allowance for the allocator.
    assert 0 < max(later) < first + 18_000 * 200 + 4 * 2**20
