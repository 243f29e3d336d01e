"""What the doctor tries on a device. Run as a module, this is the child process that tries it."""

import statistics
import tempfile
import time
import warnings
from typing import Any

import torch
import torch.distributed as dist

from xrun.child import answer, ask
from xrun.engine.ranks.board import Board
from xrun.engine.ranks.collectives import connect, wants_host_memory
from xrun.errors import XrunWarning
from xrun.kernels import cases
from xrun.kernels.backend import TorchBackend
from xrun.kernels.checking import check
from xrun.kernels.ipex import fused_ops
from xrun.kernels.memory import Workspace
from xrun.kernels.queue import open_queue
from xrun.kernels.sycl_backend import SyclBackend
from xrun.kernels.tuning import tuned_shape

_DEADLINE_S = 180  # The first kernel waits for the launcher's build and for the compiler.
_TIMED_SUMS, _TIMED_VALUES = 20, 2048


def try_backend(device: str, backend: str) -> dict[str, Any]:
    """Run one op. `difference` says how its result differs from the twin's on the CPU."""
    question = {"device": device, "backend": backend}
    result: dict[str, Any] = ask(__name__, [question], _DEADLINE_S)[0]
    return result


def try_collectives(devices: list[str]) -> dict[str, Any]:
    """Connect a process for each device, as a run does, and time a small sum."""
    board, host = Board.create(len(devices)), wants_host_memory(torch.device(devices[0]))
    with tempfile.TemporaryDirectory() as folder:
        shared = {"board": board.descriptor, "size": board.size, "folder": folder, "host": host}
        questions = [shared | {"rank": rank, "device": each} for rank, each in enumerate(devices)]
        result: dict[str, Any] = ask(__name__, questions, _DEADLINE_S, [board.descriptor])[0]
    return result


def _run_op(device: torch.device, backend: str) -> dict[str, Any]:
    if backend == "sycl":
        queue = open_queue(device)
        difference = check(cases.norm, SyclBackend(queue, tuned_shape(queue), Workspace(device)))
        return {"driver": queue.identity[2], "difference": difference, "warnings": []}
    with warnings.catch_warnings(record=True, action="always", category=XrunWarning) as caught:
        fused = fused_ops(device)
    return {
        "fused_ops": [kind.__name__ for kind in fused],
        "difference": check(cases.norm, TorchBackend(Workspace(device), fused)),
        "warnings": [str(each.message) for each in caught if each.category is XrunWarning],
    }


def _sum(device: torch.device, board: Board, folder: str, host: bool) -> dict[str, Any]:
    store = dist.FileStore(f"{folder}/store", board.size)
    all_reduce, warning = connect(board, store, device, host)
    tensor, seconds = torch.zeros(_TIMED_VALUES, device=device), []
    for _ in range(_TIMED_SUMS):
        started = time.perf_counter()
        all_reduce(tensor)
        tensor.cpu()  # waits for the device
        seconds.append(time.perf_counter() - started)
    board.exchange()  # A rank that left early would close the others' sockets.
    library = "xccl" if device.type == "xpu" else "gloo"
    return {
        "ranks": board.size,
        "path": "host memory" if host or warning else library,
        "all_reduce_8kb_ms": round(1e3 * statistics.median(seconds), 3),
        "warning": warning,
    }


def _try(question: dict[str, Any]) -> dict[str, Any]:
    if (device := torch.device(question["device"])).type == "xpu":
        torch.xpu.set_device(device)
    if "backend" in question:
        return _run_op(device, question["backend"])
    board = Board(question["board"], question["rank"], question["size"])
    return _sum(device, board, question["folder"], question["host"])


if __name__ == "__main__":
    answer(_try)
