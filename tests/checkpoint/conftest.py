import shutil

import pytest


@pytest.fixture
def single(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "single")


@pytest.fixture
def sharded(tiny, tmp_path):
    return shutil.copytree(tiny("llama", max_shard_size="1MB"), tmp_path / "sharded")
