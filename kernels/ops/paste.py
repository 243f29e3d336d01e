from dataclasses import dataclass

from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.op import HostCall, Op, Work
from xrun.kernels.runtime.memory import Workspace


@dataclass(frozen=True, kw_only=True)
class Paste(Op):
    """out = x, or zero without it. Only prompts need it, so it is left to torch."""

    x: Tensor | None
    out: Tensor

    def reference(self) -> None:
        if self.x is None:
            self.out.zero_()
        else:
            self.out.copy_(self.x)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield HostCall("paste", self.reference)
