"""The few bytes that cross the bus when the host computes a layer's experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.runtime.memory import Carver
from xrun.models.layers.moe import Experts


class TransferBuffer:
    """A layer's input and its routing, then the card's part of that routing, then the host's sums.

    Each of the three is one run of bytes, so it crosses in one copy. The card and the host each
    have such a parcel.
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
            scales = (rows, width // BLOCK, 2)
            self.x = Operand(
                self.x.values, take((rows, width), torch.int8), take(scales, torch.float32)
            )
        weights, places = take((rows, choices), torch.float32), integers(rows, choices)
        sources, runs = integers(pairs), integers(min(held, pairs), 3)
        self.routing = Routing(held, weights, places, sources, integers(pairs), runs, layer.count)
        self.request = memory[: (first := take.used)]
        # A last choice stands for the host's sum.
        weights, places = take((rows, choices + 1), torch.float32), integers(rows, choices + 1)
        runs = integers(min(cached, pairs), 3)
        self.hits = Routing(cached, weights, places, sources, integers(pairs), runs, layer.count)
        self.reply = memory[first : take.used]
        self.sums = take((rows, width), torch.float32)
        self.nbytes = take.used

    @classmethod
    def size(cls, layer: Experts, rows: int, cached: int, rounds: bool) -> int:
        endless = torch.empty(1 << 40, dtype=torch.uint8, device="meta")
        return cls(endless, layer, rows, cached, rounds).nbytes


class Divider:
    """Divides the routing in the host's parcel between the card and the host, in numpy."""

    def __init__(self, parcel: TransferBuffer) -> None:
        self._own, self._card = (
            {name: getattr(each, name).numpy() for name in ("weights", "places", "experts", "runs")}
            for each in (parcel.routing, parcel.hits)
        )
        self._sums = parcel.routing.pairs + np.arange(len(parcel.sums), dtype=np.int32)

    @property
    def runs(self) -> Any:
        return self._own["runs"].tolist()

    def __call__(self, hits: Sequence[Any], misses: Sequence[Any]) -> None:
        own, card = self._own, self._card
        card["experts"][:] = -1
        for slot, first, count in hits:
            card["experts"][first : first + count] = slot
        for side, runs in ((card, hits), (own, misses)):
            side["runs"][len(runs) :] = 0
            if runs:
                side["runs"][: len(runs)] = runs
        on_card = card["experts"][own["places"]] >= 0  # A place of -1 stays so on both sides.
        card["weights"][:, :-1], card["weights"][:, -1] = own["weights"], 1
        card["places"][:, :-1] = np.where(on_card, own["places"], -1)
        card["places"][:, -1] = self._sums if misses else -1
        own["places"][on_card] = -1
