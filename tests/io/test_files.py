"""A file that is replaced whole leaves no part behind, however its writer ends."""

import os
import signal
import subprocess
import sys

import pytest

from xrun.errors import UsageError
from xrun.io.files import check_writable, replacing

WRITER = """
import os, signal, sys, threading
from pathlib import Path
from xrun.io.files import replacing

path, way = Path(sys.argv[1]), sys.argv[2]
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)

def write():
    with replacing(path) as file:
        file.write(bytes(100_000))
        print(flush=True)
        sys.stdin.read()

if way == "named":
    del os.O_TMPFILE
if way == "thread":
    threading.Thread(target=write, daemon=True).start()
    try:
        threading.Event().wait()
    finally:
        os._exit(130)
write()
"""
CAUGHT = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


@pytest.mark.parametrize(
    ("way", "number"),
    [(way, number) for way in ("main", "thread", "named") for number in CAUGHT]
    + [("main", signal.SIGKILL)],
)
def test_a_signal_leaves_only_the_old_file(tmp_path, way, number):
    (path := tmp_path / "weights.packed").write_text("old")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WRITER, path, way], **pipes) as writer:
        assert writer.stdout.readline()
        writer.send_signal(number)
        assert writer.wait(60) in (-number, 128 + number)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.parametrize("named", [False, True])
def test_a_new_file_has_the_given_mode_and_an_old_one_its_own(tmp_path, monkeypatch, named):
    if named:
        monkeypatch.delattr(os, "O_TMPFILE")
    path = tmp_path / "file"
    for content, mode in ((b"first", 0o600), (b"second", 0o640)):
        with replacing(path) as file:
            file.write(content)
        assert (path.read_bytes(), path.stat().st_mode & 0o777) == (content, mode)
        path.chmod(0o640)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "cause"),
    [(".", "not a regular file"), ("absent/file", "no folder"), ("link", "no folder")],
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name, cause):
    (tmp_path / "link").symlink_to("absent/file")
    with pytest.raises(UsageError, match=f"Cannot write .*{cause}"):
        check_writable(tmp_path / name)


def test_checking_a_writable_path_changes_nothing(tmp_path):
    (old := tmp_path / "old").write_text("old")
    check_writable(old)
    check_writable(tmp_path / "new")
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "old")
