from dataclasses import dataclass

from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.op import HostCall, Op, Work
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.memory import Workspace


@dataclass(frozen=True)
class AllReduce(Op):
    group: Group
    tensor: Tensor

    def reference(self) -> None:
        self.group.all_reduce(self.tensor)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield HostCall("all-reduce", self.reference)
