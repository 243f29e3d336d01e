"""Ranks as threads of the test process, since a new process spends seconds on imports.

Everything but the spawning is real: the channel, the collectives and each worker's loop.
"""

import functools
import os
import threading
from contextlib import contextmanager
from unittest import mock

import torch

from tests.support.drive import poison_runner, start
from xrun.engine.distributed import worker
from xrun.engine.distributed.channel import SharedChannel
from xrun.engine.distributed.processes import WorkerProcesses
from xrun.engine.runner import Runner
from xrun.kernels.runtime import opening
from xrun.kernels.runtime.launcher import Launcher
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.toolchain import find_runtime

_thread = threading.local()


@functools.cache
def queue_for(rank, device):
    """As in a process of its own, a rank shares no queue, threads or loaded kernel."""
    if not rank:
        return opening.open_queue(device)
    launcher = Launcher(find_runtime())
    address = launcher.cpu_queue()
    return Queue(find_runtime(), launcher, device, lambda: address)


class ThreadRank:
    """Stands in for a worker's Popen. It ends when the channel is closed."""

    def __init__(self, workers, rank):
        self.channel = SharedChannel(os.dup(workers.channel.descriptor), rank, workers.channel.size)
        self.store, self.status = workers.store, None
        self.thread = threading.Thread(target=self.follow, daemon=True)
        self.thread.start()

    def follow(self):
        _thread.rank = self.channel.rank
        self.status = worker.follow(self.channel, lambda: self.store, None)

    def poll(self):
        self.channel.headers["heartbeat"][self.channel.rank] += 1
        return self.status

    def kill(self):
        pass

    def wait(self, timeout):
        self.thread.join(timeout)


@contextmanager
def ranks_as_threads():
    def open_queue(device, for_host=False):
        rank = getattr(_thread, "rank", 0)
        return queue_for(-1 - rank if for_host else rank, device)

    with (
        mock.patch.object(
            WorkerProcesses, "_spawn", lambda self, _, rank, __: ThreadRank(self, rank)
        ),
        mock.patch("xrun.engine.runner.open_queue", open_queue),
        mock.patch("xrun.engine.distributed.collectives._is_slower", return_value=False),
    ):
        yield


def start_on_threads(model, ranks, **options):
    """As `start`. The engine gains `runners`, one for each rank."""
    runners, build = {}, Runner.__init__

    def build_and_keep(runner, *arguments):
        build(runner, *arguments)
        poison_runner(runner)
        for buffer in runner.program.workspace.buffers.values():
            buffer.view(torch.uint8).fill_(255)
        runners[runner.program.group.rank] = runner

    with ranks_as_threads(), mock.patch.object(Runner, "__init__", build_and_keep):
        engine = start(model, tensor_parallel_size=ranks, device="cpu", **options)
    if ranks > 1 and engine.plan.backend == "sycl" and "XRUN_COLLECTIVES" not in os.environ:
        assert engine.runner.program.group.mailboxes, "The all-reduce kernel failed its check."
    engine.runners = [runners[rank] for rank in range(ranks)]
    return engine
