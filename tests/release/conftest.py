"""What the releases promised: their stored files, exit codes, JSON keys and documented examples.

A failure here is a broken promise. Fix the code, and leave `files/` as record.py wrote it.
"""

import pytest

from tests.release.scripted import write_scripted


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
