"""Launches a step's forward passes on the device, by replaying recordings or eagerly, op by op."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from xrun.errors import RunError
from xrun.kernels.op import Op
from xrun.kernels.runtime.backend import Backend
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.timing import KernelTime, profile
from xrun.models.vision.image_layout import ImageEmbedding
from xrun.progress import Progress, silent
from xrun.step.program import StepProgram
from xrun.step.shapes import StepShape

_SHORT_STEP = 16  # A step with more prefill tokens than this sends heartbeats to the watchdog.
_GPU_OPS_A_WAIT = 32

Launchable = Callable[[], Any]


class StoppedError(RunError):
    """Raised to abandon a vision encoding or a long prefill whose result is no longer wanted."""


class Executor:
    def __init__(self, program: StepProgram, backend: Backend) -> None:
        self._program, self._backend = program, backend
        self._usual = program.usual_shapes()
        self._recordings: dict[StepShape, Launchable] = {}
        self.heartbeats = 0  # The stall watchdog restarts its timeout whenever this count grows.

    def heartbeat(self) -> None:
        self.heartbeats += 1

    def checkpoint(self, stopped: Callable[[], bool], wait: bool = True) -> None:
        """Send the stall watchdog a heartbeat during long work, and raise if `stopped()`."""
        if wait:
            self._backend.wait()
        self.heartbeat()
        if stopped():
            raise StoppedError("The step was stopped.")

    def recorded(self, shape: StepShape) -> Launchable:
        """Return the replayable recording of a step of this shape, recording it on first use.

        Graph memory is budgeted only for the common shapes. Others replay a list of launches.
        """
        if shape not in self._recordings:
            step = partial(self._program, shape)
            self._recordings[shape] = self._backend.record(step, as_graph=shape in self._usual)
        return self._recordings[shape]

    def record_usual(self, progress: Progress = silent) -> None:
        with progress("Recording steps", len(self._usual), "step") as advance:
            for shape in self._usual:
                self.recorded(shape)
                self.heartbeat()
                advance(1)

    def eager(
        self,
        shapes: Sequence[StepShape],
        embeddings: Sequence[ImageEmbedding],
        stopped: Callable[[], bool],
    ) -> list[Launchable]:
        backend = self._backend
        on_cpu = backend.workspace.device.type == "cpu"

        def run_with_heartbeats(op: Op) -> None:
            backend.run(op)
            self.checkpoint(stopped, wait=on_cpu or (self.heartbeats + 1) % _GPU_OPS_A_WAIT == 0)

        is_long = sum(rows for _, rows in shapes[0].chunks) > _SHORT_STEP
        run = run_with_heartbeats if is_long else backend.run
        return [partial(self._program, shape, run, embeddings) for shape in shapes]

    def timed(self, stages: Sequence[Launchable]) -> tuple[Any, float]:
        """Launch the passes and wait for them. Return the last result and the total seconds."""
        started = perf_counter()
        try:
            results = [stage() for stage in stages]
        finally:
            self._backend.wait()
        return results[-1], perf_counter() - started

    def profile(self, shapes: Sequence[StepShape]) -> Sequence[KernelTime]:
        backend = self._backend
        assert isinstance(backend, SyclBackend), "Only SYCL kernels can be profiled."
        work = [item for shape in shapes for item in backend.trace(partial(self._program, shape))]
        return profile(backend, work, 1 if shapes[0].chunks else 5, self.heartbeat)
