"""Ranks as threads, each with its own view of one channel."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from tests.support.threads import queue_for
from xrun.engine.distributed import collectives
from xrun.engine.distributed.channel import MESSAGE_BYTES, SharedChannel
from xrun.errors import RunError, UsageError
from xrun.kernels import ops
from xrun.kernels.config import cpu_configs
from xrun.kernels.layouts.mailbox import MailboxShape, SharedMemory
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.queue import Queue
from xrun.kernels.runtime.sharing import CpuSharing
from xrun.kernels.runtime.sycl_backend import SyclBackend

SHAPE = MailboxShape.of(3, 64, 512, "float32")


def on_each_rank(size, job):
    first = SharedChannel.create(size)
    boards = [
        first,
        *(SharedChannel(os.dup(first.descriptor), rank, size) for rank in range(1, size)),
    ]
    with ThreadPoolExecutor(size) as pool:
        try:
            return list(pool.map(job, boards, timeout=300))
        finally:
            first.close()


def whole_numbers(rank, count):
    """Their sums are exact in any order."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-1000, 1000, (count,), generator=generator).float()


def connect(channel, store, path, shape=SHAPE, deadline_s=0):
    backend = SyclBackend(queue_for(channel.rank, CPU), cpu_configs()[0], Workspace(CPU))
    return backend, collectives.connect(channel, store, backend, path, shape, deadline_s)


def summed(backend, group, tensor):
    backend.run(ops.AllReduce(group=group, tensor=tensor))
    backend.wait()
    return tensor


def connect_and_sum(size, path, count=MESSAGE_BYTES // 4 + 3):
    """Checks one sum, of more than a message or a mailbox, and gives each rank's warning."""
    store, expected = dist.HashStore(), sum(whole_numbers(rank, count) for rank in range(size))

    def job(channel):
        backend, found = connect(channel, store, path, SHAPE._replace(ranks=size))
        tensor = summed(backend, found.group, whole_numbers(channel.rank, count)[None])
        channel.exchange()  # A rank that left early would close gloo's sockets.
        assert tensor[0].equal(expected)
        assert found.warning or found.path == path
        return found.warning

    return on_each_rank(size, job)


@pytest.mark.parametrize("path", collectives.PATHS)
def test_sums_are_right(path):
    assert connect_and_sum(3, path) == [None] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_in_16_bits_all_ranks_get_the_same_bits(size):
    """Sizes change from sum to sum, and a rank that is ahead must not overwrite a peer's cell."""
    shape, sizes = MailboxShape.of(size, 64, 200, "float16"), [1, 64, 3, 40, 1, 1, 200, 2] * 10

    def part(rank, turn):
        generator = torch.Generator().manual_seed(1000 * rank + turn)
        return torch.randn(sizes[turn], 200, generator=generator) * 1e5  # beyond float16's range

    def job(channel):
        backend, found = connect(channel, None, "kernel", shape)
        return [summed(backend, found.group, part(channel.rank, x)) for x in range(len(sizes))]

    first, *others = on_each_rank(size, job)
    for turn, total in enumerate(first):
        expected = sum(part(rank, turn).bfloat16().float() for rank in range(size))
        is_relayed = size > 2 and sizes[turn] >= 32
        assert total.equal(expected.bfloat16().float() if is_relayed else expected)
        assert all(each[turn].equal(total) for each in others)


def test_a_poll_gives_up_and_names_the_rank():
    def job(channel):
        backend, found = connect(channel, None, "kernel", SHAPE, deadline_s=0.05)
        if channel.rank != 2:  # It never sends. Only rank 0's patience follows the deadline.
            group = replace(found.group, mailboxes=replace(found.group.mailboxes, polls=5000))
            for _ in range(1000):  # After the first, none waits.
                summed(backend, group, torch.ones(1, 32))
        channel.exchange()
        return found.group.mailboxes.late_rank()

    assert on_each_rank(3, job) == [2, 2, None]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("bytes", "gave wrong sums on rank 0"),
        ("large", "gave wrong sums on rank 0"),
        ("lost", "got nothing from rank 1 on rank 0"),
    ],
)
def test_a_peer_that_writes_wrongly_is_caught_at_the_start(monkeypatch, fault, cause):
    def submit_wrongly(self, launch, segment=None, submit=Queue.submit):
        given = dict(launch.arguments)
        if (
            launch.name == "send"
            and given["rank"] == 1
            and isinstance(given["inbox"], SharedMemory)
        ):
            if fault == "lost":
                given["mailbox0"] = given["mailbox1"]
            elif fault == "bytes" or launch.groups > 1:
                given["values"] = given["values"].clone()
                given["values"][-1, -1] += 1
        submit(self, launch._replace(arguments=given), segment)

    monkeypatch.setattr(Queue, "submit", submit_wrongly)
    monkeypatch.setattr(collectives, "_CHECK_S", 2 if fault == "lost" else 20)
    warning = f"The all-reduce kernel {cause}, so the ranks exchange through host memory"
    warning += ", which is slower."
    assert connect_and_sum(2, "auto") == [warning] * 2


def test_a_rank_that_was_given_up_on_fails_too():
    """Otherwise it would add parts that its peer has since overwritten."""

    def job(channel):
        backend, found = connect(channel, None, "kernel", SHAPE._replace(ranks=2))
        group = replace(found.group, mailboxes=replace(found.group.mailboxes, polls=100))
        for rank in (1, 0):  # Rank 1 runs the whole step before rank 0 begins it.
            for _ in range(3 * (rank == channel.rank)):
                summed(backend, group, torch.ones(1, 32))
            channel.exchange()
        return group.mailboxes.late_rank()

    assert on_each_rank(2, job) == [1, 0]


def test_memory_that_one_rank_cannot_open_gives_way(monkeypatch):
    opened = itertools.count()

    def open_some(self, handle, right=CpuSharing.open):
        if next(opened) == 3:
            raise PermissionError("no peer access")
        return right(self, handle)

    monkeypatch.setattr(CpuSharing, "open", open_some)
    assert all("could not share memory (no peer access)" in x for x in connect_and_sum(2, "auto"))


@pytest.mark.parametrize(("ours", "path"), [(1.0, "kernel"), (3.0, "host")])
def test_a_cpu_takes_the_faster_path(monkeypatch, ours, path):
    monkeypatch.setattr(
        collectives, "sum_seconds", lambda _, __, group: ours if group.mailboxes else 1
    )
    found = on_each_rank(2, lambda x: connect(x, None, "auto", SHAPE._replace(ranks=2))[1])
    assert [(each.path, each.warning) for each in found] == [(path, None)] * 2


def test_a_broadcast_may_span_messages():
    value = bytes(range(251)) * (MESSAGE_BYTES // 100)
    received = on_each_rank(3, lambda channel: channel.broadcast(None if channel.rank else value))
    assert received == [value] * 3


@pytest.mark.parametrize("from_count", [1, MESSAGE_BYTES // 4])
def test_wrong_sums_on_one_rank_move_all_to_host_memory(monkeypatch, from_count):
    def corrupt(self, tensor, right=collectives.Distributed.__call__):
        right(self, tensor)
        if self._group.rank() == 1 and tensor.numel() >= from_count:
            tensor[-1] += 1

    monkeypatch.setattr(collectives.Distributed, "__call__", corrupt)
    first, second = connect_and_sum(2, "distributed")
    assert "on another rank, so the ranks exchange through host memory" in first
    assert "gave wrong sums" in second


def test_a_backend_that_cannot_start_gives_way_to_host_memory(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no peer access\nand a long trace")

    monkeypatch.setattr(collectives, "open_process_group", refuse)
    assert all("failed (no peer access), so" in each for each in connect_and_sum(2, "distributed"))


def test_wrong_sums_through_host_memory_end_the_run(monkeypatch):
    monkeypatch.setattr(collectives, "host_all_reduce", lambda channel, tensor: None)
    with pytest.raises(RunError, match="even through host memory"):
        connect_and_sum(2, "host")


@pytest.mark.parametrize(("value", "path"), [("", "auto"), ("Host", "host"), ("kernel", "kernel")])
def test_the_variable_chooses_the_path(monkeypatch, value, path):
    monkeypatch.setenv("XRUN_COLLECTIVES", value)
    assert collectives.chosen_path() == path


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("XRUN_COLLECTIVES", "nccl")
    with pytest.raises(UsageError, match="cannot be 'nccl'"):
        collectives.chosen_path()
