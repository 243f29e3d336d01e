"""A mixture of experts."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.layouts.operand import Operand, round_up
from xrun.kernels.layouts.routing import Routing
from xrun.models.config import Config
from xrun.models.layers.basic import MLP, PROJECTIONS, Linear
from xrun.models.step import Step
from xrun.quant.formats.fused import unfuse
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec, Matrix


class Experts:
    """Ranks split the experts between them, or else each expert's width."""

    def __init__(
        self,
        config: Config,
        loader: Loader,
        name: str,
        *,
        count_key: str = "num_experts",
        width_key: str = "moe_intermediate_size",
        choices_key: str = "num_experts_per_tok",
        router: str = "gate",
        projections: tuple[str, str, str] = PROJECTIONS,
        normalize: bool = True,
        shared: bool = False,
        bias: bool = False,
        gains: str | None = None,
    ) -> None:
        """`gains` names a tensor with a factor for each expert's output."""
        count, self.choices = config.size(count_key), config.size(choices_key)
        if self.choices > count:
            raise config.invalid(f"a token cannot choose {self.choices} of {count} experts")
        self.normalize, self.gains = normalize, loader.vector(gains, count) if gains else None
        self.count, self.width = count, round_up(config.hidden)
        self.is_movable = not name.startswith("mtp.")  # A head runs several times in a step.
        self.on_host = self.is_movable and loader.expert_layers < loader.policy.host_layers
        loader.expert_layers += self.is_movable
        self.own = loader.shard.items(count) if loader.policy.expert_parallel else range(count)
        gates = [LinearSpec(f"{name}.{router}", count, config.hidden, bias, "router")]
        self.shared_expert = None
        if shared:
            gates.append(LinearSpec(f"{name}.shared_expert_gate", 1, config.hidden, role="router"))
            width = config.size("shared_expert_intermediate_size")
            self.shared_expert = MLP(config, loader, f"{name}.shared_expert", width=width)
        self.gate = Linear(loader, *gates)
        self.readers = list[Matrix]()  # Experts never go through torch.
        unfuse(loader.tensors, name, count)
        width = config.size(width_key)
        self.experts = MLP(
            config,
            loader,
            f"{name}.experts.*",
            width=width,
            bias=bias,
            experts=(count, self.own),
            projections=projections,
            on_host=self.on_host,
        )
        self.inputs = self.experts.inputs + (
            self.shared_expert.inputs if self.shared_expert else []
        )

    def routing(self, step: Step) -> Routing:
        return Routing.empty(step.workspace, step.rows, self.choices, len(self.own), self.count)

    @contextmanager
    def computing(
        self, step: Step, x: Operand, routing: Routing
    ) -> Iterator[tuple[Tensor, Routing]]:
        yield self.experts(step, x, "experts", routing), routing

    def __call__(self, step: Step, x: Operand, steering: Operand | None = None) -> Tensor:
        """`steering` is what the router reads, if not `x`."""
        logits, *shared_gate = self.gate.split(self.gate(step, steering or x, "router"))
        placement = step.placements[self] if self.on_host else self
        routing = placement.routing(step)
        step.run(
            ops.Route(
                logits=logits,
                spans=step.spans,
                normalize=self.normalize,
                first_expert=self.own.start,
                out=routing,
                gains=self.gains,
            )
        )
        with placement.computing(step, x, routing) as (results, routing):
            shared = self.shared_expert(step, x, "shared") if self.shared_expert else None
        out = step.workspace.take("update", *x.values.shape)
        step.run(
            ops.Combine(
                results=results,
                routing=routing,
                shared=shared,
                shared_gate=shared_gate[0] if shared_gate else None,
                out=out,
            )
        )
        return out
