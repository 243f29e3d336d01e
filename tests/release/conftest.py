"""What release e52e45f promised, held by tests that use only the public surface.

A failure here is a broken promise: mend the code, and leave `files/` as record.py wrote it.
"""

import pytest

from tests.release.scripted import write_scripted


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return write_scripted(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
