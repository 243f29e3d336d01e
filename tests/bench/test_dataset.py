import json
from types import SimpleNamespace

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled

from xrun.bench import dataset as source

DATA = json.dumps([{"conversations": [{"value": "question"}, {"value": "answer"}]}])


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty hub cache, and a hub that must not be asked unless the test replaces it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    for name in ("get_hf_file_metadata", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **__: pytest.fail("hub was asked"))
    return tmp_path


def load():
    warnings = []
    return source.load_conversations(None, lambda note: None, warnings.append), warnings


def test_a_cached_file_needs_no_network(cache):
    folder = cache / f"datasets--{source.REPOSITORY.replace('/', '--')}"
    for name, text in (("refs/main", "a" * 40), (f"snapshots/{'a' * 40}/{source.FILENAME}", DATA)):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    assert load() == (("sharegpt", [("question", "answer")]), [])


def test_a_reachable_file_is_downloaded(cache, monkeypatch):
    (cache / "file").write_text(DATA)
    metadata = SimpleNamespace(size=len(DATA))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda *_, **__: metadata)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(cache / "file"))
    assert load() == (("sharegpt", [("question", "answer")]), [])


@pytest.mark.parametrize("error", [httpx2.ReadTimeout(""), OfflineModeIsEnabled("offline")])
def test_an_unreachable_hub_gives_the_labelled_sample(cache, monkeypatch, error):
    def probe(url, timeout):
        assert timeout <= 10
        raise error

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", probe)
    (label, pairs), (warning,) = load()
    assert "model-written" in label
    assert "--dataset-path" in warning
    assert len(set(pairs)) >= 8
