"""Kernels need each group of columns to be a run of whole blocks. Other groups are rearranged."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.errors import ModelError
from xrun.kernels.operand import BLOCK, divide_up, round_up
from xrun.quant.stored import Stored


@dataclass(frozen=True)
class Columns:
    stored: Stored
    count: int

    @property
    def rearranged(self) -> bool:
        stored = self.stored
        odd = stored.group % BLOCK != 0 and stored.group < self.count
        return odd or stored.group_of is not None

    @property
    def group(self) -> int:
        """Its size in memory."""
        return round_up(self.stored.group)

    @property
    def width(self) -> int:
        if self.rearranged:
            return divide_up(self.count, self.stored.group) * self.group
        return round_up(self.count)

    def order(self) -> Tensor:
        """The stored column at each place, or -1 for padding."""
        stored, columns = self.stored, torch.arange(self.count)
        group_of = stored.group_of() if stored.group_of else columns // stored.group
        groups, by_group = group_of.sort(stable=True)
        place_in_group = columns - torch.searchsorted(groups, groups)
        if (
            groups[0] < 0
            or groups[-1] * self.group >= self.width
            or place_in_group.max() >= self.group
        ):
            raise ModelError(
                "The checkpoint's activation order (g_idx) does not fit its groups.\n"
                "Download it again, or use another release of the model."
            )
        order = torch.full((self.width,), -1)
        order[groups * self.group + place_in_group] = by_group
        return order
