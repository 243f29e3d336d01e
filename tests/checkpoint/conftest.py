import shutil

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook

from tests.checkpoint.fake_hub import FakeHub, on_loopback


@pytest.fixture
def single(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "single")


@pytest.fixture
def sharded(tiny, tmp_path):
    return shutil.copytree(tiny("llama", max_shard_size="1MB"), tmp_path / "sharded")


@pytest.fixture
def hub(sharded, tmp_path, monkeypatch):
    fake = FakeHub(sharded)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between retries.
    connect(lambda: httpx2.MockTransport(fake.answer))
    yield fake
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.fixture
def served_hub(hub):
    with on_loopback(hub) as transport:
        connect(transport)
        yield hub


def connect(transport):
    hooks = {"request": [hf_request_event_hook]}
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=transport(), event_hooks=hooks)
    )
