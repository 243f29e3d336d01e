"""Finding the runtime and the compiler, and caching what they make."""

from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from xrun.errors import ModelError
from xrun.io.cache import read, store
from xrun.kernels import ops
from xrun.kernels.config import cpu_configs
from xrun.kernels.runtime import compiler
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.toolchain import find_runtime
from xrun.kernels.selfcheck.comparison import check

CPU = torch.device("cpu")


def test_an_old_runtime_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "distribution", lambda name: SimpleNamespace(version="2025.3.1"))
    with pytest.raises(ModelError, match=r"(?s)2025\.3\.1.*older images.*2\.13.*backend torch"):
        find_runtime()


def test_a_missing_runtime_is_named(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", missing)
    with pytest.raises(ModelError, match="pip install intel-sycl-rt"):
        find_runtime()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("PATH", "", "install g"), ("CXX", "no-such-c++", "not found"), ("CXX", "false", "Set CXX")],
)
def test_a_missing_or_broken_compiler_is_named(monkeypatch, tmp_path, variable, value, message):
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(ModelError, match=message):
        find_runtime().launcher()


@pytest.mark.full
def test_kernels_compile_once_and_again_when_the_cache_is_damaged(monkeypatch, tmp_path):
    shared, compiled, run = open_queue(CPU), [], compiler.running
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path))
    monkeypatch.setenv("SYCL_CACHE_PERSISTENT", "1")  # The compiler crashes if it sees this.
    counting = lambda *args, **kwargs: compiled.append(1) or run(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(compiler, "running", counting)

    def run_in_a_fresh_queue():
        queue = Queue(shared.runtime, shared.launcher, CPU, shared.address)
        assert check(ops.Norm.case, SyclBackend(queue, cpu_configs()[0], Workspace(CPU))) is None
        return len(compiled)

    assert [run_in_a_fresh_queue(), run_in_a_fresh_queue()] == [1, 1]
    for entry in (tmp_path / "kernels").glob("norm-*"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert run_in_a_fresh_queue() == 2


def test_a_cache_that_cannot_be_written_only_forgets(tmp_path):
    (tmp_path / "file").touch()
    store(tmp_path / "file" / "entry", b"lost")
    store(tmp_path / "entry", b"kept")
    assert [read(tmp_path / "file" / "entry"), read(tmp_path / "entry")] == [None, b"kept"]
