from dataclasses import dataclass

from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.group import Group
from xrun.kernels.memory import Workspace
from xrun.kernels.op import HostCall, Op, Work


@dataclass(frozen=True)
class AllReduce(Op):
    group: Group
    tensor: Tensor

    def twin(self) -> None:
        self.group.all_reduce(self.tensor)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield HostCall("all-reduce", self.twin)
