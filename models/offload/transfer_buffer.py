"""The activations and routing that cross PCIe when the CPU computes a layer's experts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.runtime.memory import Carver
from xrun.models.layers.moe import Experts
from xrun.models.offload.expert_cache import ExpertRun


class TransferBuffer:
    """Three contiguous regions, each moved in one copy. The GPU and the host each have a buffer.

    `request` is the layer's input and routing, `reply` the routing of the experts that the GPU has
    cached, and `sums` the CPU's result.
    """

    def __init__(
        self, memory: Tensor, layer: Experts, rows: int, cached: int, rounds: bool
    ) -> None:
        take, width, choices = Carver(memory), layer.width, layer.choices
        held, pairs = len(layer.own), rows * choices

        def integers(*shape: int) -> Tensor:
            return take(shape, torch.int32)

        self.x = Operand(take((rows, width), torch.float32))
        if rounds:
            codes = take((rows, width), torch.int8)
            self.x = Operand(self.x.values, codes, take((rows, width // BLOCK, 2), torch.float32))
        weights, places = take((rows, choices), torch.float32), integers(rows, choices)
        sources, runs = integers(pairs), integers(min(held, pairs), 3)
        self.routing = Routing(held, weights, places, sources, integers(pairs), runs, layer.count)
        self.request = memory[: take.used]
        # The GPU adds the CPU's sum as one more expert choice of each token.
        weights, places = take((rows, choices + 1), torch.float32), integers(rows, choices + 1)
        runs = integers(min(cached, pairs), 3)
        self.hits = Routing(cached, weights, places, sources, integers(pairs), runs, layer.count)
        self.reply = memory[len(self.request) : take.used]
        self.sums = take((rows, width), torch.float32)
        self.nbytes = take.used

    @classmethod
    def size(cls, layer: Experts, rows: int, cached: int, rounds: bool) -> int:
        endless = torch.empty(1 << 40, dtype=torch.uint8, device="meta")
        return cls(endless, layer, rows, cached, rounds).nbytes


class Divider:
    """Splits the routing in the host's buffer into the GPU's hits and the CPU's misses."""

    def __init__(self, buffer: TransferBuffer) -> None:
        self._own, self._card = (
            {name: getattr(each, name).numpy() for name in ("weights", "places", "experts", "runs")}
            for each in (buffer.routing, buffer.hits)
        )
        self._sums = buffer.routing.pairs + np.arange(len(buffer.sums), dtype=np.int32)

    @property
    def runs(self) -> list[ExpertRun]:
        return list(self._own["runs"].tolist())

    def __call__(self, hits: Sequence[ExpertRun], misses: Sequence[ExpertRun]) -> None:
        own, card = self._own, self._card
        card["experts"][:] = -1
        for slot, first, count in hits:
            card["experts"][first : first + count] = slot
        for side, runs in ((card, hits), (own, misses)):
            side["runs"][len(runs) :] = 0
            if runs:
                side["runs"][: len(runs)] = runs
        on_card = card["experts"][own["places"]] >= 0  # An unused place stays -1 on both sides.
        card["weights"][:, :-1], card["weights"][:, -1] = own["weights"], 1
        card["places"][:, :-1] = np.where(on_card, own["places"], -1)
        card["places"][:, -1] = self._sums if misses else -1
        own["places"][on_card] = -1
