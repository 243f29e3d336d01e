"""Runs the experts that are offloaded to host memory.

In a step with few rows, the GPU computes the experts that it has cached while the CPU computes the
rest. In a large prefill, each layer is uploaded whole while the GPU computes the previous one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.runtime.backend import Backend, Program, Run
from xrun.kernels.runtime.copies import beside, pinned, transfer
from xrun.kernels.runtime.memory import Arena, Carver, Workspace
from xrun.models.layers.basic import MLP
from xrun.models.layers.moe import Experts
from xrun.models.offload.expert_cache import ExpertCache, ExpertRun, allocate_card
from xrun.models.step import Placement, Step

# Uploading a whole layer is estimated to beat the CPU from this many prefill rows per expert.
_ROWS_AN_EXPERT = 8


class TransferBuffer:
    """The data that the GPU and the CPU exchange for an offloaded MoE layer. Each has a copy.

    Each of three contiguous regions moves in one transfer: `request` is the layer's input and
    routing, `reply` the routing of the experts that the GPU has cached, and `sums` the CPU's
    result.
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
        # The GPU adds the CPU's result as if it came from one more expert that each token chose.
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
    """Splits an MoE routing between the experts cached on the GPU and those left to the CPU."""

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
        card["weights"][:, :-1], card["weights"][:, -1] = own["weights"], 1
        card["places"][:, -1] = self._sums if misses else -1
        card["experts"][:] = -1
        if not hits:  # The CPU's routing stays as it is.
            card["runs"][:], card["places"][:, :-1] = 0, -1
            return
        for slot, first, count in hits:
            card["experts"][first : first + count] = slot
        for side, runs in ((card, hits), (own, misses)):
            side["runs"][len(runs) :] = 0
            if runs:
                side["runs"][: len(runs)] = runs
        # A (token, expert) pair that this rank skips keeps index -1 for both the GPU and the CPU.
        on_card = card["experts"][own["places"]] >= 0
        card["places"][:, :-1] = np.where(on_card, own["places"], -1)
        own["places"][on_card] = -1


@dataclass
class Traffic:
    """One rank's counters of expert offloading."""

    hits: int = 0  # experts that a step needed and the GPU had cached
    misses: int = 0
    activation_bytes: int = 0
    cached_bytes: int = 0  # bytes of expert weights uploaded to the GPU's expert caches
    staged_bytes: int = 0  # bytes of whole layers of experts uploaded for prefill
    hand_over_s: float = 0.0  # host seconds spent copying activations and dividing the experts


class HostExperts:
    """The state that all offloaded MoE layers share. `backend` is the CPU, and `card` the GPU."""

    backend: Backend
    card: Backend

    def __init__(
        self,
        layers: Sequence[Experts],
        cached: int,
        decoding: int,
        arena: Arena,
        workspace: Workspace,
    ) -> None:
        """`cached` is the size of a layer's cache, in experts. `decoding` is the most decode rows
        of a step. `workspace` is in host memory."""
        self.workspace, self.traffic, first = workspace, Traffic(), layers[0]
        self.many_rows = _ROWS_AN_EXPERT * first.count // first.choices
        self.most_rows = decoding + self.many_rows
        size = TransferBuffer.size(first, self.most_rows, cached, workspace.rounds)
        self.memory = pinned((size,), torch.uint8, arena.device, workspace.device)
        on_card = allocate_card([(x.experts, len(x.own)) for x in layers], cached, arena)
        self.layers = [HostLayer(self, x, *own) for x, own in zip(layers, on_card, strict=True)]
        self._uploader = ThreadPoolExecutor(1, "xrun-upload")
        self._ahead: tuple[HostLayer, Future[None]] | None = None

    @property
    def placements(self) -> dict[object, Placement]:
        return {each.layer: each for each in self.layers}

    def holds(self, tensor: Tensor) -> bool:
        """Whether a tensor belongs to the offloaded side, even if a CPU stands in for the GPU."""
        address = tensor.untyped_storage().data_ptr()
        scratch = (self.memory, *self.workspace.buffers.values())
        return address in self._weights or address in _addresses(scratch)

    @cached_property
    def _weights(self) -> set[int]:
        return _addresses(x for each in self.layers for x in each.layer.experts.tensors)

    def stage(self, layer: "HostLayer") -> None:
        """Finish uploading this layer's experts to the GPU, and start on the next layer's."""
        # Wait for the GPU, since the next layer's upload overwrites the previous layer's buffer.
        self.card.wait()
        ahead = self.settle()
        for each in self.layers:
            if each.cache.is_borrowed:
                each.cache.slots.clear()
        if ahead is not layer:
            layer.upload()
        if layer is not self.layers[-1]:
            following = self.layers[self.layers.index(layer) + 1]
            self._ahead = following, self._uploader.submit(following.upload)

    def settle(self) -> "HostLayer | None":
        """Wait for any background upload, as a cancelled step may leave, and return its layer."""
        if self._ahead is None:
            return None
        (layer, upload), self._ahead = self._ahead, None
        upload.result()
        return layer


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


class HostLayer:
    """Runs one offloaded MoE layer's experts on the GPU and the CPU. Implements `Placement`."""

    def __init__(
        self, shared: HostExperts, layer: Experts, staged: MLP, cache: ExpertCache
    ) -> None:
        self.shared, self.layer, self.cache, self._staged = shared, layer, cache, staged

    def upload(self) -> None:
        targets, sources = self._staged.tensors, self.layer.experts.tensors
        with beside(targets[0].device):
            for target, source in zip(targets, sources, strict=True):
                transfer(target, source)
        self.shared.traffic.staged_bytes += self._staged.nbytes

    def routing(self, step: Step) -> Routing:
        if step.prompt_rows >= self.shared.many_rows:
            return self.layer.routing(step)
        return self._buffer(step).routing

    @contextmanager
    def computing(
        self, step: Step, x: Operand, routing: Routing
    ) -> Iterator[tuple[Tensor, Routing]]:
        if step.prompt_rows >= self.shared.many_rows:
            step.run(ops.HostWork("stage experts", partial(self.shared.stage, self)))
            yield self._staged(step, x, "experts", routing), routing
            return
        card, host = self._buffer(step), self._buffer(step, self.shared.memory)
        results = step.workspace.take("experts", routing.pairs + x.rows, self.layer.width)
        exchange = _Exchange(self, step, card, host, results[routing.pairs :])
        step.run(ops.Gather(x=x.values, out=card.x))
        step.run(ops.HostWork("hand over", exchange.hand_over))
        if self.cache.count:
            self.cache.experts(step, x, "experts", card.hits)
        yield results, card.hits
        step.run(ops.HostWork("take back", exchange.take_back))

    def program(self, step: Step) -> Program:
        """The ops that compute the CPU's share of the experts, for a step of this shape."""
        buffer = self._buffer(step, self.shared.memory)
        routing = buffer.routing

        def compute(run: Run) -> None:
            own = replace(step, run=run, workspace=self.shared.workspace, prompt_rows=0)
            results = self.layer.experts(own, buffer.x, "experts", routing)
            run(
                ops.Combine(
                    results=results, routing=routing, shared=None, shared_gate=None, out=buffer.sums
                )
            )

        return compute

    def _buffer(self, step: Step, memory: Tensor | None = None) -> TransferBuffer:
        """The layer's TransferBuffer laid out in `memory`, or by default in the GPU's workspace."""
        workspace = step.workspace
        if memory is None:
            memory = workspace.take("transfer", len(self.shared.memory), dtype=torch.uint8)
        return TransferBuffer(memory, self.layer, step.rows, self.cache.count, workspace.rounds)


class _Exchange:
    """The two host calls that send an MoE layer's input to the CPU and fetch the CPU's result."""

    def __init__(
        self, owner: HostLayer, step: Step, card: TransferBuffer, host: TransferBuffer, sums: Tensor
    ) -> None:
        self._owner, self._step, self._card, self._host, self._sums = owner, step, card, host, sums
        self._misses: list[ExpertRun] = []
        self._recording: Callable[[], object] | None = None
        self._uses = 0

    @cached_property
    def _divider(self) -> Divider:
        return Divider(self._host)

    def hand_over(self) -> None:
        shared, cache, card, host = self._owner.shared, self._owner.cache, self._card, self._host
        shared.settle()
        shared.card.wait()
        began = perf_counter()
        transfer(host.request, card.request)
        hits, self._misses = cache.split(self._divider.runs)
        self._divider(hits, self._misses)
        transfer(card.reply, host.reply)
        traffic = shared.traffic
        traffic.hits += len(hits)
        traffic.misses += len(self._misses)
        traffic.activation_bytes += host.request.nbytes + host.reply.nbytes
        traffic.hand_over_s += perf_counter() - began

    def take_back(self) -> None:
        """Compute the uncached experts on the CPU while the GPU runs its queued, cached ones."""
        if not self._misses:
            return
        owner, traffic = self._owner, self._owner.shared.traffic
        self._compute()
        began = perf_counter()
        transfer(self._sums, self._host.sums)
        traffic.activation_bytes += self._sums.nbytes
        traffic.hand_over_s += perf_counter() - began
        admitted = owner.cache.admit(self._misses)
        if admitted:
            expert, slot = admitted
            targets, sources = owner.cache.experts.tensors, owner.layer.experts.tensors
            for target, source in zip(targets, sources, strict=True):
                weights = source.unflatten(0, (len(owner.layer.own), -1))[expert]
                transfer(target.unflatten(0, (owner.cache.count, -1))[slot], weights)
                traffic.cached_bytes += weights.nbytes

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
