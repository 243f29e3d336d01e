import json

import pytest

from tests.cli.conftest import expect, xrun  # noqa: F401


@pytest.fixture
def batch(xrun, tmp_path, monkeypatch):  # noqa: F811
    """Runs in an empty folder on `rows`, which are saved as in.jsonl. A string is a whole line."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *arguments, **options):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
        return xrun("batch", "-i", "in.jsonl", *arguments, **options)

    return run
