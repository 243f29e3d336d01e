"""Gives the same batch to every rank's Runner, and gives each step a deadline."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any, NoReturn, TypeVar

import torch

from xrun.checkpoint import Checkpoint
from xrun.devices.isolation import torch_device
from xrun.engine.batch import Batch
from xrun.engine.distributed.channel import ClosedError
from xrun.engine.distributed.collectives import CHOICE, connect, wants_host_memory
from xrun.engine.distributed.processes import WorkerProcesses
from xrun.engine.distributed.watchdog import TICK_S, DeviceThread, IdleTimer, StallTimer
from xrun.engine.request import Image
from xrun.engine.runner import Output, Runner, open_backend
from xrun.errors import DeviceError, RunError, StallError, XrunError, XrunWarning, device_fault
from xrun.host import claim_process, is_forked, keeping_signal_handlers, kept_in_forks, refuse_fork
from xrun.kernels.runtime.backend import Backend
from xrun.kernels.runtime.group import ALONE, Group
from xrun.kernels.runtime.opening import select_device
from xrun.plan import Plan
from xrun.plan.models import open_drafter
from xrun.progress import Advance, Progress

T = TypeVar("T")

_START_UP_S = 60.0  # the least that a rank may be silent for while it imports and loads
_FROZEN_S = 1.0  # without a heartbeat, for a rank to be named as the cause of a stall


class RankGroup:
    def __init__(
        self, plan: Plan, checkpoint: Checkpoint, backend: Backend | None, progress: Progress
    ) -> None:
        claim_process()
        kept_in_forks.add(self)
        self._plan, self._steps = plan, 0
        self._start_up_s = plan.step_timeout and max(plan.step_timeout, _START_UP_S)
        self._failure: XrunError | None = None
        self._idle = IdleTimer()
        self._thread = DeviceThread()
        self._workers: list[WorkerProcesses] = []  # one or none; shared with the finalizer
        self._end = weakref.finalize(self, _end, self._thread, self._workers)
        try:
            with keeping_signal_handlers():
                self.runner = self._load(checkpoint, backend, progress)
        except BaseException:
            self.close(failed=True)
            raise

    @property
    def is_closed(self) -> bool:
        return not self._end.alive

    def launch(self, batch: Batch) -> None:
        """Start a step. It returns once the device has it, so the caller's work delays nothing."""
        runner, workers, launched = self.runner, self._workers, SimpleQueue[None]()
        ending = self._thread.ending.is_set

        def run() -> tuple[Output, float]:
            started = perf_counter()
            for each in workers:
                each.channel.broadcast(batch)
            return runner.run(batch, partial(launched.put, None), ending), perf_counter() - started

        self._begin(run, "prefill" if batch.chunks else "decode")
        with suppress(Empty):
            launched.get(timeout=TICK_S)

    def collect(self) -> tuple[Output, float]:
        """The step's output, and the seconds that it took."""
        result: tuple[Output, float] = self._finish()
        return result

    def encode_images(self, images: Sequence[Image], interrupted: Callable[[], bool]) -> bool:
        """A step of rank 0 alone, which the others wait out."""
        stopped = lambda: interrupted() or self.is_closed  # noqa: E731
        self._begin(lambda: self.runner.encode_images(images, stopped), "encode_images")
        return bool(self._finish())

    def check(self) -> None:
        """Between steps: raise if a rank has been lost, or has been frozen for the deadline."""
        if not self._workers or self.is_closed:
            return
        workers, during, deadline_s = self._workers[0], "while idle", self._plan.step_timeout
        if error := workers.loss(during):
            self._fail(error)
        still = self._idle.note({rank: workers.heartbeat(rank) for rank in workers.ranks})
        frozen = [rank for rank, seconds in still.items() if seconds >= max(deadline_s, _FROZEN_S)]
        if frozen and deadline_s:
            self._fail(self._stall(frozen, during, deadline_s))

    def close(self, failed: bool = False) -> None:
        if self._end.detach():
            _end(self._thread, self._workers, failed)

    def _begin(self, job: Callable[[], object], name: str) -> None:
        self._require_open()
        self._steps += 1
        self._during = f"in step {self._steps} ({name})"
        self._thread.start(job)

    def _require_open(self) -> None:
        refuse_fork()
        if self.is_closed:
            raise self._failure or RunError("The model was closed. Load it again.")

    def _finish(self) -> Any:
        self._require_open()
        try:
            return self._await(self._during, self._plan.step_timeout, self._heartbeats)
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> NoReturn:
        """The ranks are out of step, or the device's state is unknown."""
        self._failure = error if isinstance(error, XrunError) else None
        self.close(failed=True)
        if self._failure and self._thread.is_alive:  # A lost rank can leave it stuck too.
            self.runner.backend.abandon()
        if isinstance(error, RunError) and not isinstance(error, DeviceError):
            self._failure = DeviceError(str(error))
            raise self._failure from error
        raise error

    def _heartbeats(self) -> int:
        # After a reset a wait may never end, and the deadline would blame a slow machine.
        self.runner.backend.check_for_reset()
        return self.runner.heartbeats

    def _load(self, checkpoint: Checkpoint, backend: Backend | None, progress: Progress) -> Runner:
        plan, device, group = self._plan, torch_device(self._plan.devices[0]), ALONE
        host = plan.tensor_parallel_size > 1 and wants_host_memory(device)
        checkpoints = [checkpoint, *filter(None, [drafter := open_drafter(plan, progress)])]
        for each in checkpoints:
            each.fetch_weights(progress)
        backend = backend or open_backend(plan, device)
        self._thread.call(lambda: select_device(device))
        if plan.tensor_parallel_size == 1:
            with torch.inference_mode(False):  # Its tensors could not be written to afterwards.
                return Runner(plan, checkpoint, backend, group, progress, drafter)
        self._workers.append(workers := self._thread.call(lambda: WorkerProcesses(plan)))
        channel, during = workers.channel, "while loading"
        paths = [str(each.path) for each in checkpoints]
        self._watch(lambda: channel.broadcast((plan, paths, host)), during)
        self._watch(channel.exchange, during)
        all_reduce, warning = self._watch(
            lambda: connect(channel, workers.store, backend.workspace.device, host),
            "in the first all-reduce",
            self._start_up_s,
        )
        if warning:
            warnings.warn(warning, XrunWarning, stacklevel=1)
        group = Group(0, channel.size, all_reduce)
        progress = self._until_closed(progress)
        runner = self._watch(
            lambda: Runner(plan, checkpoint, backend, group, progress, drafter), during
        )
        self._watch(channel.exchange, during)
        for each in checkpoints:  # Another rank may have opened the files after this one's load.
            each.refuse_changes()
        return runner

    def _until_closed(self, progress: Progress) -> Progress:
        """Stops a load on the device's thread, once the caller has given up on it."""

        @contextmanager
        def guarded(label: str, total: int, unit: str) -> Iterator[Advance]:
            def advance_if_open(amount: int) -> None:
                if self.is_closed:
                    raise ClosedError
                advance(amount)

            with progress(label, total, unit) as advance:
                yield advance_if_open

        return guarded

    def _watch(self, job: Callable[[], T], during: str, deadline_s: float = 0) -> T:
        self._thread.start(job)
        value: T = self._await(during, deadline_s, lambda: 0)
        return value

    def _await(self, during: str, deadline_s: float, heartbeats: Callable[[], int]) -> Any:
        """Each heartbeat restarts the deadline. With none, only a frozen rank is a stall."""
        workers = self._workers[0] if self._workers else None
        work, timers = (
            StallTimer(),
            {rank: StallTimer() for rank in workers.ranks} if workers else {},
        )
        frozen_s = _FROZEN_S if deadline_s else self._start_up_s

        def tick() -> None:
            if workers and (error := workers.loss(during)):
                raise error
            frozen = [
                rank
                for rank, timer in timers.items()
                if workers and timer.note(workers.heartbeat(rank)) >= frozen_s > 0
            ]
            if work.note(heartbeats()) >= deadline_s if deadline_s else frozen:
                ranks = frozen or (workers.laggards() if workers else [0])
                raise self._stall(ranks, during, deadline_s or frozen_s)

        try:
            return self._thread.result(tick)
        except RuntimeError as symptom:  # as torch.distributed raises when a peer is gone
            if workers and (error := workers.loss(during, suspected=True)):
                raise error from symptom
            if error := device_fault(symptom):
                raise error from symptom
            raise

    def _stall(self, ranks: list[int], during: str, seconds: float) -> StallError:
        names = ", ".join(f"{rank} ({self._plan.devices[rank]})" for rank in ranks)
        in_collective = len(ranks) == self._plan.tensor_parallel_size > 1
        fix = f"Try {CHOICE}=host" if in_collective else "Check `dmesg` for a reset of the device"
        return StallError(
            f"Rank{'s' * (len(ranks) > 1)} {names} stalled {during}: "
            f"no progress for {seconds:g} s.\n"
            f"{fix}, or raise --step-timeout if the machine is only slow."
        )


def _end(thread: DeviceThread, workers: list[WorkerProcesses], failed: bool = False) -> None:
    if is_forked():  # The ranks are the parent's.
        return
    for each in workers:
        with suppress(OSError):
            each.end(failed)
    thread.end(patience_s=1 if failed else 10)
