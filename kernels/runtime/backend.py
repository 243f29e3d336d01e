"""The ways to run an op that need no SYCL: through its reference, or only on paper."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch

from xrun.kernels.config import KernelConfig
from xrun.kernels.op import HostCall, Launch, Op
from xrun.kernels.runtime.kernel import Kernel
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.variants import Refused, choose
from xrun.progress import Progress, silent

Run = Callable[[Op], None]
Program = Callable[[Run], object]  # issues ops, and does nothing else
Fused = Mapping[
    type, Callable[[Any], None]
]  # for a class of op, what runs in place of its reference


class Backend(Protocol):
    workspace: Workspace

    def prepare(self, programs: Iterable[Program], progress: Progress = silent) -> None:
        """Do now whatever would delay the first run of these programs."""

    def run(self, op: Op) -> None: ...

    def rounding(self, op: Op) -> float:
        """The share by which the op's results may differ from its reference's, beyond float32's."""

    def record(self, program: Program, as_graph: bool = True) -> Callable[[], object]:
        """Return a call that has the program's effect. Only a graph takes memory on the device."""

    def wait(self) -> None:
        """Let all work end, so that torch may touch its tensors."""

    def check_for_reset(self) -> None:
        """Raise if the GPU was reset. Any thread may ask, while another waits for the device."""

    def abandon(self) -> None:
        """Never wait for the device again, since it has stalled."""


class TorchBackend:
    def __init__(self, workspace: Workspace, fused: Fused | None = None) -> None:
        self.workspace, self.fused = workspace, fused or {}

    def prepare(self, programs: Iterable[Program], progress: Progress = silent) -> None:
        for program in programs:
            program(lambda op: None)  # This brings the workspace to its full size.

    def run(self, op: Op) -> None:
        with torch.no_grad():
            if fused := self.fused.get(type(op)):
                fused(op)
            else:
                op.reference()

    def rounding(self, op: Op) -> float:
        return 0

    def record(self, program: Program, as_graph: bool = True) -> Callable[[], object]:
        return lambda: program(self.run)

    def wait(self) -> None:
        """References are torch ops, which are in order with all others."""

    def check_for_reset(self) -> None:
        """torch's own errors name a reset."""

    def abandon(self) -> None:
        """This backend never waits."""


def trace(
    program: Program, config: KernelConfig, workspace: Workspace, refused: Refused = ()
) -> list[Launch | HostCall]:
    """The work that a program would do. It needs no device, and accepts meta tensors."""
    work: list[Launch | HostCall] = []
    program(lambda op: work.extend(choose(op, config, refused).lower(workspace)))
    return work


def kernels_of(work: Iterable[Launch | HostCall]) -> list[Kernel]:
    return list(dict.fromkeys(item.kernel for item in work if isinstance(item, Launch)))
