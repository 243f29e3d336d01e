from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Op, Work
from xrun.kernels.operand import Operand


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """residual += update, then out = rmsnorm(residual) × weight."""

    residual: Tensor  # [rows, padded width]
    update: Tensor | None
    weight: Tensor  # [padded width]
    out: Operand
    width: int
    epsilon: float

    def twin(self) -> None:
        if self.update is not None:
            self.residual.add_(self.update)
        mean = self.residual.square().sum(-1, keepdim=True) / self.width
        # An overflowed mean would scale the row to a quiet zero; mean - mean makes that NaN.
        factor = torch.rsqrt(mean + self.epsilon) + (mean - mean)
        self.out.write(self.residual * factor * self.weight)

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield Launch(config.kernel("norm"), self.out.rows, vars(self))
