"""Ranks as threads, each with its own view of one channel."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from benchmarks import collectives as benchmark
from xrun.engine.distributed import collectives
from xrun.engine.distributed.channel import MESSAGE_BYTES, SharedChannel
from xrun.errors import RunError, UsageError

CPU = torch.device("cpu")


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


def connect_and_sum(size, host, count=MESSAGE_BYTES // 4 + 3):
    """Checks one sum, of more than a message, and gives each rank's warning."""
    store, expected = dist.HashStore(), sum(whole_numbers(rank, count) for rank in range(size))

    def job(channel):
        all_reduce, warning = collectives.connect(channel, store, CPU, host)
        all_reduce(tensor := whole_numbers(channel.rank, count))
        channel.exchange()  # A rank that left early would close gloo's sockets.
        assert tensor.equal(expected)
        return warning

    return on_each_rank(size, job)


@pytest.mark.parametrize("host", [True, False])
def test_sums_are_right(host):
    assert connect_and_sum(3, host) == [None] * 3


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
    first, second = connect_and_sum(2, host=False)
    assert "on another rank, so the ranks exchange through host memory" in first
    assert "gave wrong sums" in second


def test_a_backend_that_cannot_start_gives_way_to_host_memory(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no peer access\nand a long trace")

    monkeypatch.setattr(collectives, "open_process_group", refuse)
    assert all("failed (no peer access), so" in each for each in connect_and_sum(2, host=False))


def test_wrong_sums_through_host_memory_end_the_run(monkeypatch):
    monkeypatch.setattr(collectives, "host_all_reduce", lambda channel, tensor: None)
    with pytest.raises(RunError, match="even through host memory"):
        connect_and_sum(2, host=True)


@pytest.mark.parametrize(
    ("choice", "on_cpu", "on_gpu"),
    [("", True, False), ("Host", True, True), ("distributed", False, False)],
)
def test_the_variable_chooses_the_path(monkeypatch, choice, on_cpu, on_gpu):
    monkeypatch.setenv("XRUN_COLLECTIVES", choice)
    assert collectives.wants_host_memory(CPU) is on_cpu
    assert collectives.wants_host_memory(torch.device("xpu:0")) is on_gpu


def test_an_unknown_path_is_refused(monkeypatch):
    monkeypatch.setenv("XRUN_COLLECTIVES", "nccl")
    with pytest.raises(UsageError, match="cannot be 'nccl'"):
        collectives.wants_host_memory(CPU)


@pytest.mark.full
def test_the_benchmark_runs(capsys):
    benchmark.main(["--turns", "2", "--repeats", "3"])
    assert "gloo / host memory" in capsys.readouterr().out
