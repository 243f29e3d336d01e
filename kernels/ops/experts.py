"""The routing before a mixture of experts' matmuls, and the weighted sum after them."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.operand import BLOCK, divide_up, round_up
from xrun.kernels.layouts.routing import Routing
from xrun.kernels.layouts.spans import Spans
from xrun.kernels.op import Argument, Cases, Op, Work, grid, row_stride
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CHUNKS, DECODING, CaseBuilder, Ranges

_TILE = 32  # rows that one work-group routes; must equal kTile in sycl/route.cpp
_MANY_TILES = ((0, 290), (7, 0), (3, 9))


class Route(Op):
    """Top-k routing on a softmax over all experts. Padding rows choose no expert."""

    logits: Tensor  # [rows, all experts]; in memory, each row is padded to a multiple of 32
    spans: Spans
    normalize: bool  # whether a row's weights are rescaled to sum to 1
    first_expert: int  # the first expert that this rank holds
    out: Routing
    gains: Tensor | None = None  # [all experts]: each multiplies its expert's routing weight

    CASES = grid(normalize=False, gains=False) + grid(normalize=True, gains=True)
    CASES += grid(experts=256, choices=8, held=range(256), ranges=[((5, 1),), _MANY_TILES])

    def reference(self) -> None:
        out = self.out
        chosen = self.logits.argsort(dim=1, descending=True, stable=True)[:, : out.places.shape[1]]
        weights = self.logits.softmax(1).gather(1, chosen)
        out.weights.copy_(weights / weights.sum(1, keepdim=True) if self.normalize else weights)
        local = torch.full_like(chosen, -1)
        for _, _, rows in self.spans:
            local[rows] = chosen[rows] - self.first_expert
        held = (local >= 0) & (local < out.expert_count)
        if self.gains is not None:
            out.weights.mul_(torch.where(held, self.gains[chosen], 1))
        local, pairs = local.flatten(), held.flatten().nonzero()[:, 0]
        pairs = pairs[local[pairs].argsort(stable=True)]
        out.places.fill_(-1).view(-1)[pairs] = torch.arange(len(pairs)).to(out.places)
        out.sources.zero_()[: len(pairs)] = pairs // chosen.shape[1]
        out.experts.fill_(-1)[: len(pairs)] = local[pairs]
        experts, counts = local[pairs].unique(return_counts=True)
        runs = torch.stack([experts, counts.cumsum(0) - counts, counts], 1)
        out.runs.zero_()[: len(runs)] = runs

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        out, (rows, experts) = self.out, self.logits.shape
        kernel = config.wide_kernel("route", kExperts=experts, kChoices=out.places.shape[1])
        tiles = divide_up(rows, _TILE)
        counts = workspace.take("routing counts", tiles, round_up(experts), dtype=torch.int32)
        sizes = {"rows": rows, "stride": self.logits.stride(0), "run_count": len(out.runs)}
        launch = partial(self.launch, kernel, tiles, out, self.spans, counts=counts, **sizes)
        if tiles > 1:
            yield launch(counting=True)._replace(detail="counts")
        yield launch(counting=False)

    @classmethod
    def case(
        cls,
        build: CaseBuilder,
        normalize: bool = True,
        experts: int = 21,
        choices: int = 3,
        held: range = range(14, 19),
        ranges: Ranges = CHUNKS,
        gains: bool = False,
    ) -> Self:
        """A test case whose router logits are whole numbers, to check how ties are broken."""
        spans = build.spans(ranges)
        rows, pairs = spans.rows, spans.rows * choices
        sizes = [(rows, choices), (pairs,), (pairs,), (min(len(held), pairs), 3)]
        places, sources, chosen, runs = (build.integer_output(*size) for size in sizes)
        weights = build.output(rows, choices)
        return cls(
            logits=build.normal(rows, round_up(experts)).mul_(3).round_()[:, :experts],
            spans=spans,
            normalize=normalize,
            first_expert=held.start,
            out=Routing(len(held), weights, places, sources, chosen, runs, experts),
            gains=build.normal(experts) if gains else None,
        )

    @classmethod
    def routing_case(cls, build: CaseBuilder, **arguments: Any) -> Routing:
        op = cls.case(build, **arguments)
        op.reference()
        return op.out

    def cases(self) -> Cases:
        held = range(self.first_expert, self.first_expert + self.out.expert_count)
        case = partial(self.case, experts=self.logits.shape[1], choices=self.out.places.shape[1])
        case = partial(case, gains=self.gains is not None)
        for ranges in (CHUNKS, DECODING):
            yield partial(case, normalize=self.normalize, held=held, ranges=ranges)


# The arguments of sycl/mixture.hpp, for a launch that mixes no experts.
NO_MIXTURE: dict[str, Argument] = {"gate_stride": 0}
NO_MIXTURE |= dict.fromkeys(("results", "weights", "places", "shared", "shared_gate"))


class Combine(Op):
    """out = the weighted sum of each row's expert outputs + sigmoid(shared_gate) × shared"""

    results: Tensor  # [pairs, padded width]
    routing: Routing
    shared: Tensor | None  # [rows, padded width]
    shared_gate: Tensor | None  # [rows, 1]
    out: Tensor

    @property
    def choices(self) -> int:
        return self.routing.places.shape[1]

    @property
    def arguments(self) -> dict[str, Argument]:
        """The arguments of sycl/mixture.hpp."""
        return {
            "results": self.results,
            "weights": self.routing.weights,
            "places": self.routing.places,
            "shared": self.shared,
            "shared_gate": self.shared_gate,
            "gate_stride": row_stride(self.shared_gate),
        }

    def reference(self) -> None:
        places = self.routing.places.long()
        weighted = self.results[places] * self.routing.weights[..., None]
        self.out.copy_(torch.where(places[..., None] < 0, 0, weighted).sum(1))
        if self.shared is not None and self.shared_gate is not None:
            self.out.add_(self.shared * self.shared_gate.sigmoid())

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, width = self.out.shape
        splits = divide_up(width, config.subgroups * BLOCK) if config.is_for_gpu else 1
        kernel = config.kernel("combine", kChoices=self.choices)
        yield self.launch(kernel, rows * splits, self, width=width, splits=splits)

    @classmethod
    def case(cls, build: CaseBuilder, choices: int = 3) -> Self:
        op = cls.inputs_case(build, choices, 288)
        build.watch("the output", op.out)
        return op

    @classmethod
    def inputs_case(cls, build: CaseBuilder, choices: int, width: int) -> Self:
        """A test case whose output is not compared."""
        routing = Route.routing_case(build, experts=max(21, choices), choices=choices)
        return cls(
            results=build.normal(routing.pairs, width),
            routing=routing,
            shared=build.normal(38, width),
            shared_gate=build.normal(38, 32)[:, :1],
            out=build.allocate((38, width)),
        )

    def cases(self) -> Cases:
        yield partial(self.case, choices=self.choices)
