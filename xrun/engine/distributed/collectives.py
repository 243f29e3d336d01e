"""All-reduce by torch.distributed or shared host memory. Its sums are verified at start-up."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from xrun.engine.distributed.channel import MESSAGE_BYTES, SharedChannel
from xrun.errors import RunError, UsageError, first_line

Reducer = Callable[[Tensor], None]

CHOICE = "XRUN_COLLECTIVES"
LOOPBACK = "127.0.0.1"
FOREVER = timedelta(days=3650)  # torch.distributed's timeout. RankGroup detects stalls instead.
_MESSAGE = MESSAGE_BYTES // 4
_CHECKED_SIZES = (1, 2048, 3 * _MESSAGE + 5)
# By default, oneCCL prints warnings to standard output. It also listens on the network, and
# fails on a machine that has none.
_ONECCL_DEFAULTS = {
    "CCL_LOG_LEVEL": "error",
    "CCL_ATL_TRANSPORT": "ofi",
    "CCL_KVS_IFACE": "lo",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}


def wants_host_memory(device: torch.device) -> bool:
    choice = os.environ.get(CHOICE, "").lower() or "auto"
    if choice not in ("auto", "host", "distributed"):
        raise UsageError(f"{CHOICE} cannot be {choice!r}. Choose auto, host or distributed.")
    return choice == "host" or (choice == "auto" and device.type == "cpu")


def connect(
    channel: SharedChannel, store: dist.Store, device: torch.device, host: bool
) -> tuple[Reducer, str | None]:
    """Return an all-reduce that gave correct test sums on every rank, and a warning or None.

    The warning says why torch.distributed was given up for shared host memory.
    """
    through_host = partial(host_all_reduce, channel)
    problem = None
    if not host:
        try:
            chosen = Distributed(store, channel.rank, channel.size, device)
            problem = None if _is_right(chosen, channel, device) else "gave wrong sums"
        except RuntimeError as error:
            problem = f"failed ({first_line(error)})"
        if _on_all_ranks(problem is None, channel):
            return chosen, None
        problem = f"torch.distributed {problem or 'failed on another rank'}, "
        problem += "so the ranks exchange through host memory, which is slower."
    if not _on_all_ranks(_is_right(through_host, channel, device), channel):
        raise RunError(
            "Sums between ranks come back wrong, even through host memory.\n"
            "Check the cards and their driver, or run on one device."
        )
    return through_host, problem


def host_all_reduce(channel: SharedChannel, tensor: Tensor) -> None:
    # The sum uses numpy, since a torch op would wake CPU threads that then busy-wait.
    on_host = tensor.is_cpu
    values = (tensor if on_host else tensor.cpu()).numpy().reshape(-1)
    for first in range(0, len(values), _MESSAGE):
        piece = values[first : first + _MESSAGE]
        channel.outbox.view(np.float32)[: len(piece)] = piece
        with np.errstate(all="ignore"):
            np.add.reduce(channel.exchange().view(np.float32)[:, : len(piece)], out=piece)
    if not on_host:
        tensor.copy_(torch.from_numpy(values).view(tensor.shape))


class Distributed:
    """An in-place all-reduce by torch.distributed: its xccl backend on GPUs, and gloo on CPUs."""

    def __init__(self, store: dist.Store, rank: int, size: int, device: torch.device) -> None:
        self._group = open_process_group(store, rank, size, device)
        # Every all-reduce is staged in this one buffer, since oneCCL keeps a peer's handle to a
        # buffer even after the buffer is freed.
        self._buffer = torch.empty(_MESSAGE, dtype=torch.float32, device=device)
        self._options = dist.AllreduceOptions()
        # A synchronous all-reduce runs on the same SYCL queue as the model's kernels. An
        # asynchronous one would use a second queue, synchronized with events.
        self._options.asyncOp = False

    def __call__(self, tensor: Tensor) -> None:
        for piece in torch.split(tensor.view(-1), _MESSAGE):
            staged = self._buffer[: len(piece)].copy_(piece)
            work = self._group.allreduce([staged], self._options)
            if work is not None:
                work.wait()
            piece.copy_(staged)


def open_process_group(store: dist.Store, rank: int, size: int, device: torch.device) -> Any:
    """A private process group, since torch's default group belongs to the user's program."""
    if device.type == "xpu" and not dist.is_xccl_available():
        raise RuntimeError("this torch has no xccl")
    kind: Any = getattr(dist, "ProcessGroupXCCL" if device.type == "xpu" else "ProcessGroupGloo")
    if device.type == "xpu":
        for name, value in _ONECCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        if torch.__version__ < "2.9":  # Before torch 2.9, ProcessGroupXCCL takes no options.
            return kind(dist.PrefixStore("xrun", store), rank, size)
        options = kind.Options()
        options.global_ranks_in_group, options.group_name = list(range(size)), "xrun"
    else:
        options = kind._Options()
        options._devices = [kind.create_device(hostname=LOOPBACK)]
    options._timeout = FOREVER
    return kind(dist.PrefixStore("xrun", store), rank, size, options)


def _is_right(all_reduce: Reducer, channel: SharedChannel, device: torch.device) -> bool:
    """Whether known inputs sum correctly. A driver may claim peer access yet copy wrong bytes."""
    results = []
    for count in _CHECKED_SIZES:
        pattern = (torch.arange(count) % 1009 + 1).float()
        tensor = (pattern * (channel.rank + 1)).to(device)
        all_reduce(tensor)
        results.append(tensor.cpu().equal(pattern * (channel.size * (channel.size + 1) // 2)))
    return all(results)


def _on_all_ranks(truth: bool, channel: SharedChannel) -> bool:
    channel.outbox[0] = truth
    return bool(channel.exchange()[:, 0].all())
