"""Runs ops as SYCL kernels, one by one or from a recording."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from xrun.errors import ModelError, XrunWarning, first_line, lack_of_memory
from xrun.kernels.backend import Program, kernels_of, trace
from xrun.kernels.case_table import case_like
from xrun.kernels.checking import check
from xrun.kernels.launcher import LauncherError
from xrun.kernels.memory import Workspace
from xrun.kernels.op import HostCall, Launch, Op
from xrun.kernels.operand import BLOCK, Operand
from xrun.kernels.ops import Norm
from xrun.kernels.queue import Queue
from xrun.kernels.shape import Shape, cautious_shape
from xrun.progress import Progress, silent


class SyclBackend:
    def __init__(self, queue: Queue, shape: Shape, workspace: Workspace) -> None:
        self.queue, self.shape, self.workspace = queue, shape, workspace
        self._in_flight: list[Launch] = []  # A kernel's tensors must outlive it.
        self._graphs_proved = False
        weakref.finalize(self, _drain, queue, self._in_flight)

    def prepare(self, programs: Iterable[Program], progress: Progress = silent) -> None:
        """Load the programs' kernels, and check each against its twin once for this device."""
        ops: list[Op] = []
        for program in programs:
            program(ops.append)
        difference = self._prove(ops, progress)
        if difference and self.shape != (cautious := cautious_shape(self.shape)):
            self.shape, first = cautious, difference
            if not (difference := self._prove(ops, progress)):
                advice = "Using slower, cautious kernels. Please report `xrun doctor --kernels`."
                warnings.warn(f"{first}.\n{advice}", XrunWarning, stacklevel=1)
        if difference:
            raise ModelError(f"{difference}.\nUpdate the device's driver, or use --backend torch.")
        if self.shape.as_graph and not self._graphs_proved:
            self._graphs_proved = True
            if fault := self._prove_graphs():
                self.shape = replace(self.shape, as_graph=False)
                problem = f"Graphs do not work on {self.queue.name}: {fault}"
                warnings.warn(f"{problem}.\nLaunching one by one.", XrunWarning, stacklevel=1)

    def run(self, op: Op) -> None:
        for item in op.lower(self.shape, self.workspace):
            if isinstance(item, HostCall):
                _call_between(self.queue, item)
            else:
                self._in_flight.append(item)
                self.queue.submit(item)

    def record(self, program: Program) -> "Recording":
        with _OnlyViews():  # type: ignore[no-untyped-call]
            work = trace(program, self.shape, self.workspace)
        return Recording(self.queue, work, self.shape)

    def wait(self) -> None:
        _drain(self.queue, self._in_flight)

    def abandon(self) -> None:
        self.queue.stalled = True

    def _prove(self, ops: list[Op], progress: Progress) -> str | None:
        """What is wrong with the first kernel that cannot be built or differs from its twin."""
        users = {x: op for op in ops for x in kernels_of(op.lower(self.shape, self.workspace))}
        unchecked = [kernel for kernel in users if not self.queue.is_trusted(kernel)]
        workspace = Workspace(self.queue.device, dtype=self.workspace.dtype)
        try:
            self.queue.load(users, progress)
            with (progress if unchecked else silent)(
                "Checking kernels", len(unchecked), "kernel"
            ) as advance:
                for kernel in unchecked:
                    apart = SyclBackend(self.queue, self.shape, workspace)
                    if difference := check(case_like(users[kernel]), apart):
                        return f"Kernel {kernel} is wrong on {self.queue.name}: {difference}"
                    self.queue.trust(kernel)
                    advance(1)
        except (LauncherError, RuntimeError) as error:  # The second is torch's, or oneDNN's.
            if lack_of_memory(error):
                raise
            return first_line(error)
        return None

    def _prove_graphs(self) -> str | None:
        """What is wrong with replays. They must keep their order among torch's own ops."""
        total, one, out = torch.ones(3, 1, BLOCK, dtype=torch.float32).to(self.queue.device)
        op = Norm(residual=total, update=one, weight=one[0], out=Operand(out), width=1, epsilon=1)
        (add,) = op.lower(self.shape, self.workspace)
        double = HostCall("double", partial(total.mul_, 2))
        try:
            replay = Recording(self.queue, [add, add, double], self.shape)
            replay()
            replay()
            self.wait()
        except LauncherError as error:
            return first_line(error.detail)
        return None if total.cpu().eq(16).all() else "a replay gave wrong values"


class Recording:
    """Segments of kernels, each replayed with one call, and the host calls between them."""

    def __init__(self, queue: Queue, work: Sequence[Launch | HostCall], shape: Shape) -> None:
        queue.load(kernels_of(work))
        ways = (shape.as_graph, shape.dialect != "subgroup")
        self._parts: list[Callable[[], None]] = []
        segments: list[int] = []
        weakref.finalize(self, _release, queue, segments, list(work))
        for _, items in groupby(work, type):
            segment = None
            for item in items:
                if isinstance(item, HostCall):
                    self._parts.append(partial(_call_between, queue, item))
                    continue
                if segment is None:
                    segments.append(segment := queue.launcher.new_segment(queue.address(), *ways))
                    self._parts.append(partial(_replay, queue, segment))
                queue.submit(item, segment)

    def __call__(self) -> None:
        for part in self._parts:
            part()


class _OnlyViews(TorchDispatchMode):
    """Refuses torch ops that compute, since a replay would skip them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not func.is_view and func.name() != "aten::empty.memory_format":
            raise RuntimeError(f"{func.name()} ran in a recorded step. Declare it as a HostCall.")
        return func(*args, **kwargs or {})


def _call_between(queue: Queue, item: HostCall) -> None:
    # On a GPU torch shares the queue, which keeps its ops in order with the kernels.
    if queue.device.type == "cpu":
        queue.wait()
    item.call()


def _replay(queue: Queue, segment: int) -> None:
    queue.launcher.replay(queue.address(), segment)


def _drain(queue: Queue, held: list[Any]) -> None:
    if queue.stalled:
        queue.abandoned += held  # Its kernels may yet write to their tensors.
    else:
        queue.wait()
    held.clear()


def _release(queue: Queue, segments: list[int], held: list[Any]) -> None:
    _drain(queue, held)
    for segment in () if queue.stalled else segments:
        queue.launcher.free_segment(segment)
