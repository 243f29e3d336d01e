from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Op, Work
from xrun.kernels.packed import PANEL, PackedWeight


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Looks up rows of a table that starts at `first_token`. Tokens outside it give zeros."""

    table: PackedWeight
    tokens: Tensor  # int32 [rows]
    out: Tensor  # [rows, padded width]
    first_token: int = 0

    def twin(self) -> None:
        rows = self.tokens.long() - self.first_token
        held = (rows >= 0) & (rows < self.table.panels * PANEL)
        panels, place = torch.unique(rows * held // PANEL, return_inverse=True)
        found = self.table[panels].dequantize()[place * PANEL + rows % PANEL]
        self.out.copy_(torch.where(held[:, None], found, 0))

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
            },
        )
