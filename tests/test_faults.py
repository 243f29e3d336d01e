"""A full or damaged cache, two first runs at once, and a lack of memory."""

import errno
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from xrun.engine.distributed import worker
from xrun.engine.distributed.channel import SharedChannel
from xrun.errors import ErrorText, ModelError, UsageError
from xrun.io.cache import KERNELS, WEIGHTS, cache_folder, read, store
from xrun.kernels import ops
from xrun.kernels.config import cpu_configs
from xrun.kernels.runtime import compiler
from xrun.kernels.runtime.launcher import Launcher
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.toolchain import Runtime
from xrun.kernels.selfcheck import tuning
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import check
from xrun.progress import silent
from xrun.quant.saved import SavedWeights

CPU, SHAPE = torch.device("cpu"), cpu_configs()[0]


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Starts a queue on an empty cache, and checks a kernel. The compiler's runs are counted."""
    own, op = open_queue(CPU), ops.Norm.case(CaseBuilder(CPU))
    (launch,) = op.lower(SHAPE, Workspace(CPU))
    images = list(compiler.spirv_images(own.runtime, [launch.kernel]).values())
    library = own.runtime.launcher()

    def start():
        queue = Queue(own.runtime, own.launcher, CPU, own.address)
        (backend := SyclBackend(queue, SHAPE, Workspace(CPU))).prepare([lambda run: run(op)])
        assert check(ops.Norm.case, backend) is None
        assert own.runtime.launcher() == library
        return queue

    start.compiled = []
    monkeypatch.setattr(compiler, "_compile_in_child", lambda _: start.compiled.append(1) or images)
    monkeypatch.setattr(Runtime, "_build_launcher", lambda _: library)
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path))
    return start


@contextmanager
def files_of_at_most(size):
    """Writes fail part of the way, as on a full disk, and for root too."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_cache_keeps_its_old_entries_and_no_part_of_a_new_one(monkeypatch, tmp_path):
    monkeypatch.setenv("XRUN_CACHE", str(tmp_path))
    store(entry := tmp_path / "entry", b"old")
    saved = SavedWeights("0" * 24, [torch.ones(1 << 16)], "model", "int4")
    with files_of_at_most(1000):
        store(entry, bytes(2000))
        saved.save()
    assert (read(entry), saved.restore(silent)) == (b"old", False)
    assert set(tmp_path.rglob("*")) == {entry, tmp_path / WEIGHTS}


def test_kernels_run_from_a_read_only_cache(fresh, monkeypatch, tmp_path):
    def refusing(path, flags, *rest, plain=os.open, **more):
        creates = flags & os.O_CREAT or flags & os.O_TMPFILE == os.O_TMPFILE
        if creates and str(path).startswith(str(tmp_path)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return plain(path, flags, *rest, **more)

    with monkeypatch.context() as read_only:
        read_only.setattr(os, "open", refusing)
        fresh()
        assert not list((tmp_path / KERNELS).iterdir())
    fresh()
    monkeypatch.setattr(os, "open", refusing)
    fresh()
    assert len(fresh.compiled) == 2


def test_every_kind_of_kernel_entry_is_made_again_when_it_is_damaged(fresh, tmp_path):
    queue = fresh()
    kept = [path for path in (tmp_path / KERNELS).iterdir() if path.suffix != ".lock"]
    assert {path.suffix for path in kept} == {"", ".spirv", ".native"}
    for path in kept:
        path.write_bytes(path.read_bytes()[:-1])
    fresh()
    assert None not in map(read, kept)
    store(tuning._path(SHAPE, queue.name), b'{"rows": 3}')
    assert tuning.tuned_config(CPU, queue.name) == SHAPE


def test_machine_code_that_the_driver_refuses_is_made_again_from_spirv(fresh, tmp_path):
    fresh()
    (native,) = (tmp_path / KERNELS).glob("*.native")
    store(native, foreign := b"from another machine" * 9)
    fresh()
    assert (len(fresh.compiled), read(native) != foreign) == (1, True)


def test_two_first_runs_at_once_compile_once(fresh, monkeypatch):
    together, load = threading.Barrier(2), Queue.load

    def load_together(queue, kernels, *rest):
        together.wait(60)
        load(queue, kernels, *rest)

    monkeypatch.setattr(Queue, "load", load_together)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: fresh(), range(2)))
    assert len(fresh.compiled) == 1


def test_a_user_without_a_home_is_told_to_name_a_cache(monkeypatch):
    monkeypatch.setenv("XRUN_CACHE", "~no-such-user/cache")
    with pytest.raises(UsageError, match="Set XRUN_CACHE"):
        cache_folder()


def test_a_driver_that_is_out_of_memory_is_not_called_faulty():
    launcher = Launcher(open_queue(CPU).runtime)
    launcher._functions["wait"] = lambda queue: b"error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"
    with pytest.raises(ModelError, match="Lower max_model_len"):
        launcher.call("wait", 0)


def test_another_rank_that_is_out_of_memory_names_the_fix(monkeypatch):
    monkeypatch.setattr(worker, "_serve", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    channel = SharedChannel.create(1)
    assert worker.follow(channel, lambda: None, None) == ModelError.exit_code
    assert "Lower --max-model-len" in channel.errors()[0].render({})


@pytest.mark.parametrize(
    ("field", "sent_whole"),
    [("short", True), ("long" * 9000, False), (lambda: 0, False)],
    ids=["short", "long", "unpicklable"],
)
def test_a_ranks_error_reaches_rank_0_with_its_fields_or_as_text(field, sent_whole):
    channel = SharedChannel.create(1)
    channel.report(ModelError(ErrorText("Lower {--max-model-len}: {field}", field=field)))
    text = channel.errors()[0].render({})
    assert text.startswith("Lower --max-model-len: ")
    assert isinstance(channel.errors()[0], ModelError) == sent_whole


def test_the_rank_that_failed_first_comes_first():
    channel = SharedChannel.create(3)
    for rank in (2, 1):
        SharedChannel(os.dup(channel.descriptor), rank, 3).report(ModelError(f"of rank {rank}"))
    assert list(channel.errors()) == [2, 1]
