from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.op import HostCall, Op, Work
from xrun.kernels.runtime.memory import Workspace


@dataclass(frozen=True, kw_only=True)
class HostLookup(Op):
    """out = read(keys), for a table that the device does not hold. numpy wakes no torch threads."""

    read: Callable[[NDArray[np.int32]], NDArray[np.float32]]
    keys: Tensor  # int32 [rows, ...]
    out: Tensor  # [rows, width]

    def reference(self) -> None:
        found = self.read(self.keys.cpu().numpy())
        if self.out.is_cpu:
            self.out.numpy()[:] = found
        else:
            self.out.copy_(torch.from_numpy(found))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield HostCall("host lookup", self.reference)
