"""Experts that live in host memory.

For few rows the CPU computes them, except those that the card has cached, and the two work at once.
For many rows each layer goes up to the card, while the one before it is in use.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import Operand
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.runtime.backend import Backend, Program, Run
from xrun.kernels.runtime.copies import beside, pinned, transfer
from xrun.kernels.runtime.memory import Arena, Workspace
from xrun.models.layers.basic import MLP
from xrun.models.layers.moe import Experts
from xrun.models.offload.expert_cache import ExpertCache, allocate_card
from xrun.models.offload.transfer_buffer import Divider, TransferBuffer
from xrun.models.step import Placement, Step

_ROWS_AN_EXPERT = 8  # on average, from which sending a layer up is estimated to pay


@dataclass
class Traffic:
    """Of one rank, since its start."""

    hits: int = 0  # an expert that a step needed in a layer, and the card had
    misses: int = 0
    activation_bytes: int = 0
    cached_bytes: int = 0  # of the experts that went up to a cache
    staged_bytes: int = 0  # of the layers that went up for prompts
    hand_over_s: float = 0.0  # the host's time for the copies and for dividing the work


class HostExperts:
    """What such layers share. `backend` is the host's, and `card` the step's."""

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
        """`decoding` is the most rows of a step beside its prompts. `workspace` is the host's."""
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
        """Whether it is the host's memory, which a CPU standing in for a card cannot tell."""
        scratch = (self.memory, *self.workspace.buffers.values())
        address = tensor.untyped_storage().data_ptr()
        return address in self._weights or any(
            address == x.untyped_storage().data_ptr() for x in scratch
        )

    @cached_property
    def _weights(self) -> set[int]:
        return {
            x.untyped_storage().data_ptr()
            for each in self.layers
            for x in each.layer.experts.tensors
        }

    def stage(self, layer: "HostLayer") -> None:
        """Have it whole on the card, and begin on the next."""
        self.card.wait()  # The buffer that the next will take was the last one's.
        ahead = self.settle()
        for each in self.layers:
            if each.cache.is_borrowed:
                each.cache.slots.clear()
        if ahead is not layer:
            layer.upload()
        for following in self.layers[self.layers.index(layer) + 1 :][:1]:
            self._ahead = following, self._uploader.submit(following.upload)

    def settle(self) -> "HostLayer | None":
        """Wait for the layer that is on its way, as one may be after a step that was stopped."""
        if self._ahead is None:
            return None
        (layer, upload), self._ahead = self._ahead, None
        upload.result()
        return layer


class HostLayer:
    """A `Placement`."""

    def __init__(
        self, shared: HostExperts, layer: Experts, staged: MLP, cache: ExpertCache
    ) -> None:
        self.shared, self.layer, self.cache, self._staged = shared, layer, cache, staged

    def upload(self) -> None:
        with beside(self._staged.tensors[0].device):
            for target, source in zip(
                self._staged.tensors, self.layer.experts.tensors, strict=True
            ):
                transfer(target, source)
        self.shared.traffic.staged_bytes += self._staged.nbytes

    def routing(self, step: Step) -> Routing:
        if step.prompt_rows >= self.shared.many_rows:
            return self.layer.routing(step)
        return self._parcel(step).routing

    @contextmanager
    def computing(
        self, step: Step, x: Operand, routing: Routing
    ) -> Iterator[tuple[Tensor, Routing]]:
        if step.prompt_rows >= self.shared.many_rows:
            step.run(ops.HostWork("stage experts", partial(self.shared.stage, self)))
            yield self._staged(step, x, "experts", routing), routing
            return
        card, host = self._parcel(step), self._parcel(step, self.shared.memory)
        results = step.workspace.take("experts", routing.pairs + x.rows, self.layer.width)
        exchange = _Exchange(self, step, card, host, results[routing.pairs :])
        step.run(ops.Gather(x=x.values, out=card.x))
        step.run(ops.HostWork("hand over", exchange.hand_over))
        if self.cache.count:
            self.cache.experts(step, x, "experts", card.hits)
        yield results, card.hits
        step.run(ops.HostWork("take back", exchange.take_back))

    def program(self, step: Step) -> Program:
        """What the host computes in such a step."""
        parcel = self._parcel(step, self.shared.memory)

        def compute(run: Run) -> None:
            own = replace(step, run=run, workspace=self.shared.workspace, prompt_rows=0)
            results = self.layer.experts(own, parcel.x, "experts", parcel.routing)
            run(
                ops.Combine(
                    results=results,
                    routing=parcel.routing,
                    shared=None,
                    shared_gate=None,
                    out=parcel.sums,
                )
            )

        return compute

    def _parcel(self, step: Step, memory: Tensor | None = None) -> TransferBuffer:
        """The card's, unless `memory` is the host's."""
        if memory is None:
            memory = step.workspace.take("parcel", len(self.shared.memory), dtype=torch.uint8)
        return TransferBuffer(
            memory, self.layer, step.rows, self.cache.count, step.workspace.rounds
        )


class _Exchange:
    """One layer's two host calls, in one shape of step."""

    def __init__(
        self, owner: HostLayer, step: Step, card: TransferBuffer, host: TransferBuffer, sums: Tensor
    ) -> None:
        self._owner, self._step, self._card, self._host, self._sums = owner, step, card, host, sums
        self._misses: list[Any] = []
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
        traffic.hits, traffic.misses = traffic.hits + len(hits), traffic.misses + len(self._misses)
        traffic.activation_bytes += host.request.nbytes + host.reply.nbytes
        traffic.hand_over_s += perf_counter() - began

    def take_back(self) -> None:
        """The card has its work by now, so it computes while the host does."""
        if not self._misses:
            return
        owner, traffic = self._owner, self._owner.shared.traffic
        self._compute()
        began = perf_counter()
        transfer(self._sums, self._host.sums)
        traffic.activation_bytes += self._sums.nbytes
        traffic.hand_over_s += perf_counter() - began
        if admitted := owner.cache.admit(self._misses):
            sides = (
                (owner.layer.experts, len(owner.layer.own)),
                (owner.cache.experts, owner.cache.count),
            )
            sources, targets = (
                [x.unflatten(0, (count, -1))[index] for x in experts.tensors]
                for (experts, count), index in zip(sides, admitted, strict=True)
            )
            for target, source in zip(targets, sources, strict=True):
                transfer(target, source)
                traffic.cached_bytes += source.nbytes

    def _compute(self) -> None:
        """A second use shows that the step is a recorded one."""
        backend, self._uses = self._owner.shared.backend, self._uses + 1
        if self._uses == 2:
            self._recording = backend.record(self._owner.program(self._step))
        if self._recording:
            self._recording()
        else:
            self._owner.program(self._step)(backend.run)
        backend.wait()
