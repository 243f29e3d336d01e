from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.builder import CaseBuilder
from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Cases, Launch, Op, Work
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
        yield Launch(config.wide_kernel("norm"), self.out.rows, vars(self))

    @classmethod
    def case(
        cls, build: CaseBuilder, width: int = 333, rounded: bool = True, update: bool = True
    ) -> Self:
        residual = build.padded(3, width)
        build.watch("the residual", lambda: residual)
        return cls(
            residual=residual,
            update=build.padded(3, width) if update else None,
            weight=build.padded(width),
            out=build.output_operand(3, width, rounded),
            width=width,
            epsilon=0.01,
        )

    def cases(self, config: KernelConfig) -> Cases:
        case = partial(
            self.case, rounded=self.out.codes is not None, update=self.update is not None
        )
        yield from (case, partial(case, width=5000))  # for all the blocks that a part holds

    @classmethod
    def all_cases(cls) -> Cases:
        yield from (partial(cls.case), partial(cls.case, width=20, rounded=False, update=False))
        yield partial(cls.case, width=5000)
