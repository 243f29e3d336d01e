"""Real models' configs, templates and tensor lists, which are not ours to hand on."""

import os
from pathlib import Path

import pytest


def real_file(name):
    """A file or folder under $XRUN_TEST_DATA. Without it, the test that asks is skipped."""
    folder = os.environ.get("XRUN_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip(f"XRUN_TEST_DATA names no folder with {name}.")
    return Path(folder, name)
