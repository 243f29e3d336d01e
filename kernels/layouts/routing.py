"""The result of routing a step's rows to a layer's experts."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.kernels.runtime.memory import Workspace


@dataclass(frozen=True)
class Routing:
    """Each (row, chosen expert) is a pair. A pair's place is its index once sorted by expert."""

    expert_count: int  # on this rank
    weights: Tensor  # float32 [rows, choices]
    places: Tensor  # [rows, choices]: each pair's place; -1 for padding, or another rank's expert
    sources: Tensor  # [pairs]: the row at each place
    experts: Tensor  # [pairs]: the expert at each place, or -1
    runs: Tensor  # [experts that could be chosen, 3]: expert, first place, count; then zeros
    all_experts: int

    @classmethod
    def empty(
        cls, workspace: Workspace, rows: int, choices: int, experts: int, all_experts: int
    ) -> "Routing":
        pairs = rows * choices
        return cls(
            experts,
            workspace.take("routing weights", rows, choices),
            workspace.take("routing places", rows, choices, dtype=torch.int32),
            workspace.take("routing sources", pairs, dtype=torch.int32),
            workspace.take("routing experts", pairs, dtype=torch.int32),
            workspace.take("routing runs", min(experts, pairs), 3, dtype=torch.int32),
            all_experts,
        )

    @property
    def pairs(self) -> int:
        return len(self.sources)

    @property
    def arguments(self) -> dict[str, Tensor | int]:
        return vars(self) | {"held": self.expert_count}

    @property
    def share_read(self) -> float:
        """The share of this rank's experts that a step reads, if no two pairs share an expert."""
        return min(self.pairs / self.all_experts, 1)

    def __iter__(self) -> Iterator[tuple[int, slice]]:
        """Each chosen expert and its places. This reads the device, so only references use it."""
        for expert, first, count in self.runs.tolist():
            if count:
                yield expert, slice(first, first + count)
