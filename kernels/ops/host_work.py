from collections.abc import Callable
from dataclasses import dataclass

from xrun.kernels.config import KernelConfig
from xrun.kernels.op import HostCall, Op, Work
from xrun.kernels.runtime.memory import Workspace


@dataclass(frozen=True)
class HostWork(Op):
    """What the host does at this point of a step, and again in each replay."""

    name: str
    call: Callable[[], object]

    def reference(self) -> None:
        self.call()

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield HostCall(self.name, self.call)
