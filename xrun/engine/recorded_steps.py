"""Decode steps, each recorded once for its shape and then replayed."""

from collections.abc import Callable
from functools import partial

from xrun.kernels.runtime.backend import Backend
from xrun.progress import Progress, silent
from xrun.step.program import StepProgram
from xrun.step.shapes import StepShape


class RecordedSteps:
    """The plan has room for the usual shapes' graphs. Others replay as loops of launches."""

    def __init__(self, program: StepProgram, backend: Backend) -> None:
        self._program, self._backend = program, backend
        self._usual = program.usual_shapes()
        self._replays: dict[StepShape, Callable[[], object]] = {}

    def get(self, shape: StepShape) -> Callable[[], object]:
        if shape not in self._replays:
            step = partial(self._program, shape)
            self._replays[shape] = self._backend.record(step, as_graph=shape in self._usual)
        return self._replays[shape]

    def record_usual(self, progress: Progress = silent) -> None:
        with progress("Recording steps", len(self._usual), "step") as advance:
            for shape in self._usual:
                self.get(shape)
                advance(1)
