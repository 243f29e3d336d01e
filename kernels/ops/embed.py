from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.packed import PANEL, Format, PackedWeight
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import FORMATS, GGUF_FORMATS, CaseBuilder


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Looks up rows of a table that starts at `first_token`. Tokens outside it give zeros."""

    table: PackedWeight
    tokens: Tensor  # int32 [rows]
    out: Tensor  # [rows, padded width]
    first_token: int = 0
    gain: float = 1.0

    def reference(self) -> None:
        rows = self.tokens.long() - self.first_token
        held = (rows >= 0) & (rows < self.table.panels * PANEL)
        panels, place = torch.unique(rows * held // PANEL, return_inverse=True)
        found = self.table[panels].dequantize()[place * PANEL + rows % PANEL]
        self.out.copy_(torch.where(held[:, None], found * self.gain, 0))

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        yield Launch(
            config.kernel("embed", **self.table.format.constants),
            len(self.tokens),
            {
                **self.table.arguments,
                "tokens": self.tokens,
                "out": self.out,
                "first_token": self.first_token,
                "table_rows": self.table.panels * PANEL,
                "gain": self.gain,
            },
        )

    @classmethod
    def case(cls, build: CaseBuilder, format: Format) -> Self:
        table = build.weight(format, 70, 300)
        tokens = build.integers(0, 130, 23)
        out = build.output(23, table.width)
        return cls(table=table, tokens=tokens, out=out, first_token=9, gain=1.5)

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, format=self.table.format)

    @classmethod
    def all_cases(cls) -> Cases:
        yield from (partial(cls.case, format=format) for format in (*FORMATS, *GGUF_FORMATS))
