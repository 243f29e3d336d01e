from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.kernels.builder import FORMATS, CaseBuilder
from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.operand import divide_up
from xrun.kernels.packed import FLOATS, PANEL, Format, PackedWeight
from xrun.kernels.source import LANES


@dataclass(frozen=True, kw_only=True)
class Quantize(Op):
    """Quantizes symmetrically. For each group it stretches the plain step by each of `stretches`,
    refits the step by least squares, and keeps the best."""

    source: Tensor  # float32 [panels, width, PANEL]
    stretches: Tensor  # float32 [tries]
    out: PackedWeight

    def twin(self) -> None:
        format, width = self.out.format, self.out.width
        weight = F.pad(self.source.mT.flatten(0, 1), (0, -width % format.group))
        weight = weight.unflatten(1, (-1, format.group))
        # The extreme keeps its sign and meets the negative end, which has one more integer.
        extreme = weight.gather(2, weight.abs().argmax(2, keepdim=True))
        unit = weight * _reciprocal(extreme)
        scale, best = extreme / -self._range, torch.zeros_like(extreme)
        for stretch in self.stretches:
            codes = self._snap(unit * (-self._range * stretch))
            stressed = codes * (0.25 + unit.abs())
            cross = (stressed * unit).sum(2, keepdim=True)
            fitted = cross * _reciprocal((stressed * codes).sum(2, keepdim=True))
            scale = torch.where(fitted * cross > best, fitted * extreme, scale)
            best = best.maximum(fitted * cross)
        scale = scale.to(FLOATS[format.scale])
        codes = self._snap(weight * _reciprocal(scale.float())).flatten(1)[:, :width]
        codes = (codes + self._range).byte() if format.is_integer else codes.to(FLOATS["e4m3"])
        self.out.write(codes, scale[..., 0], None)

    @property
    def _range(self) -> float:
        format = self.out.format
        return 1 << (format.bits - 1) if format.is_integer else torch.finfo(FLOATS["e4m3"]).max

    def _snap(self, x: Tensor) -> Tensor:
        if self.out.format.is_integer:
            return x.round().clamp(-self._range, self._range - 1)
        return x.clamp(-self._range, self._range).to(FLOATS["e4m3"]).float()

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        format, width = self.out.format, self.out.width
        yield Launch(
            config.one_part_kernel("quantize", Weight=format.kind, Scale=format.scale),
            self.out.panels * divide_up(width, format.group) * PANEL // LANES,
            {
                "source": self.source,
                "stretches": self.stretches,
                "codes": self.out.codes,
                "scales": self.out.scales,
                "width": width,
                "group": format.group,
                "tries": len(self.stretches),
            },
        )

    @classmethod
    def case(cls, build: CaseBuilder, format: Format) -> Self:
        width = divide_up(300, format.group) * format.group
        source = build.normal(3, width, PANEL)
        source[0, :, :3] = 0
        out = PackedWeight.empty(format, 3 * PANEL, width, build.allocate)

        # Two steps may fit about equally well, so compare how good the result is.
        def error() -> torch.Tensor:
            return (out.dequantize() - source.mT.flatten(0, 1)).square().mean(1)

        build.watch("each row's squared error", error, 0.1)
        build.watch("the squared error", lambda: error().mean(0, keepdim=True), 5e-3)
        return cls(
            source=source,
            stretches=build.hold(torch.tensor([1, 0.9, 1.1], dtype=torch.float32)),
            out=out,
        )

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, format=self.out.format)

    @classmethod
    def all_cases(cls) -> Cases:
        for format in (*FORMATS, Format("int8", 32, "float16")):
            if format.kind in ("int4", "int8", "e4m3") and not format.zeros:
                yield partial(cls.case, format=format)


def _reciprocal(x: Tensor) -> Tensor:
    return torch.where(x.abs() > 2.0**-103, 1 / x, 0)
