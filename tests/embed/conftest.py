import pytest

from tests.serve.conftest import serve  # noqa: F401
from tests.support.embedders import write_embedder, write_transformer


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """Tests share it: copy before editing."""
    prompts = {"query": "Why is the sky: "}
    return write_embedder(tmp_path_factory.mktemp("embedder"), "bert", prompts=prompts)


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return write_transformer(tmp_path_factory.mktemp("reranker"), "bert", labels=1)
