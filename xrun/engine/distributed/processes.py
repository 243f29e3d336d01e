"""Rank 0's control of the worker processes: starting them, watching them and ending them."""

import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

import torch.distributed as dist

from xrun.devices.isolation import isolating_variables
from xrun.devices.torchrun import torchrun_place
from xrun.engine.distributed.channel import SharedChannel
from xrun.engine.distributed.collectives import FOREVER, LOOPBACK
from xrun.engine.distributed.watchdog import TICK_S
from xrun.errors import ErrorText, ModelError, OutOfMemoryError, RunError, UsageError, XrunError
from xrun.io.child import child_environment, command_for
from xrun.plan import Plan

_GRACE_S = 2
_DYING_S = 1  # seconds to wait, after a dying worker's sockets close, for its exit status


class WorkerProcesses:
    def __init__(self, plan: Plan) -> None:
        """Start the workers. The calling thread must outlive them: Linux kills them if it ends."""
        self.channel = SharedChannel.create(plan.tensor_parallel_size)
        self.ranks = range(1, self.channel.size)
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._logs = {rank: tempfile.TemporaryFile() for rank in self.ranks}  # noqa: SIM115
        path = f"/proc/{os.getpid()}/fd/{self.channel.descriptor}"
        if torchrun_place():
            self.store: dist.Store = next(dist.rendezvous("env://", timeout=FOREVER))[0]
            if self.store.check([channel_key()]):
                advice = "Under torchrun, xrun loads one model. Use {-tp} without torchrun."
                raise UsageError(ErrorText(advice))
            self.store.set(channel_key(), path)
        else:
            self.store, port = _loopback_store(self.channel.size)
            for rank in self.ranks:
                self._children[rank] = self._spawn(plan, rank, port)

    def heartbeat(self, rank: int) -> int:
        return int(self.channel.headers["heartbeat"][rank])

    def loss(self, during: str, suspected: bool = False) -> XrunError | None:
        """The error to raise if a worker has died or reported an exception, and otherwise None."""
        raised = self.channel.errors()
        # When a rank dies, torch.distributed raises in its peers before the death can be seen.
        until = time.monotonic() + (_DYING_S if suspected or raised else 0)
        while not self._ended() and time.monotonic() < until:
            time.sleep(TICK_S)
        for rank, status in self._ended().items():
            what, why = f"Rank {rank} was lost {during}", self._describe_end(rank, status)
            return RunError(ErrorText("{what}: {why}", what=what, why=why))
        for rank, error in raised.items():
            kinds = UsageError, OutOfMemoryError, ModelError
            kind = next((x for x in kinds if isinstance(error, x)), RunError)
            return kind(ErrorText("{what}: {why}", what=f"Rank {rank} failed {during}", why=error))
        return None

    def laggards(self) -> list[int]:
        """The ranks that have not reached the barrier at which the others wait."""
        arrivals = self.channel.headers["arrivals"].tolist()
        return [rank for rank, count in enumerate(arrivals) if count == min(arrivals)]

    def end(self, failed: bool) -> None:
        if failed and torchrun_place():
            self._end_under_torchrun()
        self.channel.close()
        for child in self._children.values():
            child.kill()  # SIGKILL is safe, since a worker has no state to save.
        for child in self._children.values():
            with suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_S)
        for log in self._logs.values():
            log.close()

    def _end_under_torchrun(self) -> None:
        """Kill the workers, since torchrun would take half a minute to end a frozen one."""
        if threading.current_thread() is threading.main_thread():
            # When a worker dies, torchrun sends SIGTERM to the remaining ranks. Rank 0 ignores it,
            # so that it can finish printing its error.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in filter(None, self.channel.headers["pid"][1:].tolist()):
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _ended(self) -> dict[int, int]:
        """By rank, the exit status of each worker that exited without reporting an error."""
        statuses = {rank: child.poll() for rank, child in self._children.items()}
        failed = self.channel.headers["failed"]
        return {rank: x for rank, x in statuses.items() if x is not None and not failed[rank]}

    def _spawn(self, plan: Plan, rank: int, port: int) -> subprocess.Popen[bytes]:
        environment = child_environment()
        device = plan.devices[rank]
        if device == "cpu":
            threads = str(max(len(os.sched_getaffinity(0)) // self.channel.size, 1))
            environment |= {"SYCL_CPU_NUM_CUS": threads, "OMP_NUM_THREADS": threads}
        elif variables := isolating_variables(device, self.channel.size):
            environment, device = environment | variables, "xpu:0"
        facts = (os.getpid(), self.channel.descriptor, rank, self.channel.size, port, device)
        return subprocess.Popen(
            command_for("xrun.engine.distributed.worker", *facts),
            stdin=subprocess.DEVNULL,
            stdout=self._logs[rank],
            stderr=subprocess.STDOUT,
            pass_fds=[self.channel.descriptor],
            env=environment,
            start_new_session=True,  # The terminal's Ctrl-C then reaches only rank 0.
        )

    def _describe_end(self, rank: int, status: int) -> str | ErrorText:
        if status == -signal.SIGKILL:
            return ErrorText(
                "it was killed, perhaps for lack of memory.\nTry a lower {--max-model-len}."
            )
        log = self._logs[rank]
        log.seek(max(log.seek(0, os.SEEK_END) - 300, 0))
        last = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = signal.strsignal(-status) if status < 0 else f"exit code {status}"
        detail = f" ({last})" if last else ""
        return f"{ending}{detail}.\nCheck `dmesg` for a fault of the device."


def channel_key() -> str:
    return f"xrun channel {os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"


def _loopback_store(size: int) -> tuple[dist.Store, int]:
    """A loopback-only TCPStore and its port. By default, a TCPStore listens on all interfaces."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        descriptor = listener.detach()
    store = dist.TCPStore(
        LOOPBACK, port, size, True, FOREVER, wait_for_workers=False, master_listen_fd=descriptor
    )
    return store, port
