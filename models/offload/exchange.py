"""The exchange between the GPU and the CPU for an offloaded MoE layer: one copy each way."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.runtime.copies import start_download, transfer
from xrun.kernels.runtime.memory import Carver
from xrun.models.layers.moe import Experts
from xrun.models.step import Step

if TYPE_CHECKING:
    from xrun.models.offload.host_experts import HostLayer


class TransferBuffer:
    """`request` is a layer's input and routing, and `sums` the CPU's result for each row."""

    def __init__(self, memory: Tensor, layer: Experts, rows: int, rounds: bool) -> None:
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
        self.sums = take((rows, width), torch.float32)
        self.nbytes = take.used

    @classmethod
    def size(cls, layer: Experts, rows: int, rounds: bool) -> int:
        endless = torch.empty(1 << 40, dtype=torch.uint8, device="meta")
        return cls(endless, layer, rows, rounds).nbytes


class Exchange:
    """The two host calls that send an MoE layer's input to the CPU and fetch the CPU's result."""

    def __init__(
        self,
        owner: "HostLayer",
        step: Step,
        card: TransferBuffer,
        host: TransferBuffer,
        sums: Tensor,
    ) -> None:
        self._owner, self._step, self._card, self._host, self._sums = owner, step, card, host, sums
        self._recording: Callable[[], object] | None = None
        self._uses = 0

    def hand_over(self) -> None:
        """Queue the copy to the host behind the GPU's work, without waiting for either."""
        shared = self._owner.shared
        if self._owner is shared.layers[0]:
            shared.publish_caches()
        self._arrival = start_download(self._host.request, self._card.request, shared.card)

    def take_back(self) -> None:
        """Compute the uncached experts on the CPU, and queue the copy of their sums to the GPU."""
        owner, cache, traffic = self._owner, self._owner.cache, self._owner.shared.traffic
        self._arrival()
        began, is_prefill = perf_counter(), self._step.prompt_rows > 0
        runs = self._arrays["runs"].tolist()
        rows = {expert: count for expert, _, count in runs if count}
        if is_prefill and (admitted := cache.admit_busiest(rows)):
            owner.start_upload(partial(owner.upload_to_cache, admitted))
        misses = cache.use(rows)
        if len(misses) < len(rows):
            self._skip([at for at, run in enumerate(runs) if run[0] not in misses])
        traffic.hand_over_s += perf_counter() - began

        self._compute()
        began = perf_counter()
        transfer(self._sums, self._host.sums, waits=False)
        if is_prefill:
            owner.shared.publish_caches()
        elif admitted := cache.admit_recurring(misses, rows):
            # This upload runs beside the GPU's next layers, while the CPU reads no experts.
            owner.start_upload(partial(owner.upload_to_cache, admitted))
        traffic.hits += len(rows) - len(misses)
        traffic.misses += len(misses)
        traffic.activation_bytes += self._host.request.nbytes + self._sums.nbytes
        traffic.hand_over_s += perf_counter() - began

    @cached_property
    def _arrays(self) -> dict[str, NDArray[Any]]:
        """The CPU's routing in numpy, whose calls are quicker than torch's and wake no threads."""
        routing = self._host.routing
        return {name: getattr(routing, name).numpy() for name in ("places", "experts", "runs")}

    def _skip(self, numbers: Sequence[int]) -> None:
        """Take these runs out of the CPU's routing."""
        places, experts, runs = self._arrays.values()
        for _, first, count in runs[numbers].tolist():
            experts[first : first + count] = -1
        runs[numbers, 2] = 0
        places[experts[places] < 0] = -1

    def _compute(self) -> None:
        """Run the CPU's experts. A second call means the step is being replayed, so record them."""
        backend = self._owner.shared.backend
        self._uses += 1
        if self._uses == 2:
            self._recording = backend.record(self._owner.program(self._step))
        if self._recording:
            self._recording()
        else:
            self._owner.program(self._step)(backend.run)
        backend.wait()
