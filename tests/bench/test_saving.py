import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from xrun.bench.saving import ResultFile
from xrun.errors import RunError, UsageError


def result(number):
    return {"request_throughput": number}


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_appends_at_the_same_time_lose_nothing(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(result(0)))  # as vLLM leaves it, with no final newline
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(ResultFile(path, append=True).save, map(result, range(1, 12))))
    assert sorted(line["request_throughput"] for line in read(path)) == list(range(12))
    assert list(tmp_path.iterdir()) == [path]


def test_saving_follows_a_link_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    ResultFile(link, append=False).save(result(1))
    assert read(target) == [result(1)]
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_leaves_the_old_results(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = ResultFile(tmp_path / "results.json", append=True)
    file.save(result(1))
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(RunError, match="No space"):
        file.save(result(2))
    assert [read(path) for path in tmp_path.iterdir()] == [[result(1)]]


@pytest.mark.parametrize(
    ("text", "append", "message"),
    [
        ("my notes", False, "something other"),
        ('[{"conversations": []}]', True, "something other"),
        (f"{json.dumps(result(1))}\n" * 2, False, "--append-result"),
    ],
)
def test_files_that_saving_would_spoil_are_refused(tmp_path, text, append, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UsageError, match=message):
        ResultFile(tmp_path / "file", append).check()
    assert (tmp_path / "file").read_text() == text


@pytest.mark.parametrize("name", [".", "missing/result.json", "x" * 300])
def test_unusable_paths_are_refused(tmp_path, name):
    with pytest.raises(UsageError, match="Cannot write"):
        ResultFile(tmp_path / name, append=False).check()
