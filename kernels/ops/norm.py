from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """residual += update, then out = rmsnorm(residual) × weight."""

    residual: Tensor  # [rows, padded width]
    update: Tensor | None
    weight: Tensor  # [padded width]
    out: Operand
    width: int
    epsilon: float
    update_weight: Tensor | None = None  # of a norm that the update goes through first
    gain: Tensor | None = None  # Its first element multiplies the sum.

    @property
    def is_plain(self) -> bool:
        return self.update_weight is None and self.gain is None

    def reference(self) -> None:
        if (update := self.update) is not None:
            weight = self.update_weight
            self.residual.add_(update if weight is None else self._normed(update) * weight)
            if self.gain is not None:
                self.residual.mul_(self.gain[0])
        self.out.write(self._normed(self.residual) * self.weight)

    def _normed(self, x: Tensor) -> Tensor:
        mean = x.square().sum(-1, keepdim=True) / self.width
        # An overflowed mean would scale the row to a quiet zero; mean - mean makes that NaN.
        return x * (torch.rsqrt(mean + self.epsilon) + (mean - mean))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield Launch(config.wide_kernel("norm", kPlain=self.is_plain), self.out.rows, vars(self))

    @classmethod
    def case(
        cls,
        build: CaseBuilder,
        width: int = 333,
        rounded: bool = True,
        update: bool = True,
        normed: bool = False,
        gain: bool = False,
    ) -> Self:
        residual = build.padded(3, width)
        build.watch("the residual", lambda: residual)
        return cls(
            residual=residual,
            update=build.padded(3, width).mul_(3) if update else None,
            weight=build.padded(width),
            out=build.output_operand(3, width, rounded),
            width=width,
            epsilon=0.01,
            update_weight=build.padded(width) if normed else None,
            gain=build.normal(1) if gain else None,
        )

    def cases(self, config: KernelConfig) -> Cases:
        case = partial(
            self.case,
            rounded=self.out.codes is not None,
            update=self.update is not None,
            normed=self.update_weight is not None,
            gain=self.gain is not None,
        )
        yield from (case, partial(case, width=5000))  # for all the blocks that a part holds

    @classmethod
    def all_cases(cls) -> Cases:
        yield from (partial(cls.case), partial(cls.case, width=20, rounded=False, update=False))
        yield from (partial(cls.case, width=5000), partial(cls.case, gain=True))
        yield partial(cls.case, width=5000, normed=True, gain=True)
