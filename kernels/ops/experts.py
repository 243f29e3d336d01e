"""What comes before and after the experts' matmuls."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.builder import CHUNKS, CaseBuilder
from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Cases, Launch, Op, Work
from xrun.kernels.routing import Routing
from xrun.kernels.spans import Spans


@dataclass(frozen=True, kw_only=True)
class Route(Op):
    """A softmax over all experts, of which each real row chooses the likeliest."""

    logits: Tensor  # [rows, all experts], padded in memory to whole blocks
    spans: Spans
    normalize: bool  # whether a row's weights are rescaled to sum to 1
    first_expert: int  # this rank's
    out: Routing

    def twin(self) -> None:
        out = self.out
        chosen = self.logits.argsort(dim=1, descending=True, stable=True)[:, : out.places.shape[1]]
        weights = self.logits.softmax(1).gather(1, chosen)
        out.weights.copy_(weights / weights.sum(1, keepdim=True) if self.normalize else weights)
        local = torch.full_like(chosen, -1)
        for _, _, rows in self.spans:
            local[rows] = chosen[rows] - self.first_expert
        local = local.flatten()
        pairs = ((local >= 0) & (local < out.expert_count)).nonzero()[:, 0]
        pairs = pairs[local[pairs].argsort(stable=True)]
        out.places.fill_(-1).view(-1)[pairs] = torch.arange(len(pairs)).to(out.places)
        out.sources.zero_()[: len(pairs)] = pairs // chosen.shape[1]
        out.experts.fill_(-1)[: len(pairs)] = local[pairs]
        experts, counts = local[pairs].unique(return_counts=True)
        out.runs.zero_()[: len(experts)] = torch.stack(
            [experts, counts.cumsum(0) - counts, counts], 1
        )

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        out = self.out
        tensors = ("weights", "places", "sources", "experts", "runs")
        yield Launch(
            config.wide_kernel("route"),
            1,
            {
                **{name: getattr(out, name) for name in tensors},
                **self.spans.arguments,
                "logits": self.logits,
                "chosen": workspace.take("routing choices", out.pairs, dtype=torch.int32),
                "counts": workspace.take("routing counts", out.expert_count, dtype=torch.int32),
                "rows": len(self.logits),
                "stride": self.logits.stride(0),
                "all_experts": self.logits.shape[1],
                "choices": out.places.shape[1],
                "first_expert": self.first_expert,
                "held": out.expert_count,
                "run_count": len(out.runs),
                "normalize": self.normalize,
            },
        )

    @classmethod
    def case(cls, build: CaseBuilder, normalize: bool = True) -> Self:
        """A rank's 5 of 21 experts. Logits repeat, so ties are decided too."""
        pairs = 38 * 3
        sizes = [(38, 3), (pairs,), (pairs,), (5, 3)]
        places, sources, chosen, runs = (build.integer_output(*size) for size in sizes)
        out = Routing(5, build.output(38, 3), places, sources, chosen, runs, 21)
        logits, spans = build.normal(38, 32).mul_(3).round_()[:, :21], build.spans(CHUNKS)
        return cls(logits=logits, spans=spans, normalize=normalize, first_expert=14, out=out)

    @classmethod
    def routing_case(cls, build: CaseBuilder) -> Routing:
        (op := cls.case(build)).twin()
        return op.out

    def cases(self, config: KernelConfig) -> Cases:
        yield partial(self.case, normalize=self.normalize)

    @classmethod
    def all_cases(cls) -> Cases:
        yield from (partial(cls.case, normalize=normalize) for normalize in (False, True))


@dataclass(frozen=True, kw_only=True)
class Combine(Op):
    """out = the weighted sum of each row's experts + sigmoid(shared_gate) × shared"""

    results: Tensor  # [pairs, padded width]
    routing: Routing
    shared: Tensor | None  # [rows, padded width]
    shared_gate: Tensor | None  # [rows, 1]
    out: Tensor

    def twin(self) -> None:
        places = self.routing.places.long()
        weighted = self.results[places] * self.routing.weights[..., None]
        self.out.copy_(torch.where(places[..., None] < 0, 0, weighted).sum(1))
        if self.shared is not None and self.shared_gate is not None:
            self.out.add_(self.shared * self.shared_gate.sigmoid())

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        rows, width = self.out.shape
        yield Launch(
            config.wide_kernel("combine"),
            rows,
            {
                **{
                    name: getattr(self, name)
                    for name in ("results", "shared", "shared_gate", "out")
                },
                "weights": self.routing.weights,
                "places": self.routing.places,
                "width": width,
                "choices": self.routing.places.shape[1],
                "gate_stride": 0 if self.shared_gate is None else self.shared_gate.stride(0),
            },
        )

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        routing = Route.routing_case(build)
        return cls(
            results=build.normal(routing.pairs, 96),
            routing=routing,
            shared=build.normal(38, 96),
            shared_gate=build.normal(38, 32)[:, :1],
            out=build.output(38, 96),
        )
