"""Which experts move to host memory, and how many of them the card then caches."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from xrun.devices.device import host_memory
from xrun.errors import ModelError
from xrun.kernels.runtime.toolchain import SELECTOR
from xrun.models.layers.moe import Experts
from xrun.models.offload.expert_cache import card_bytes
from xrun.options import EngineOptions
from xrun.plan.plan import HostWeights, Plan
from xrun.quant.policy import Policy
from xrun.sizes import counted, format_size

AMPLE_CONTEXT = 32768  # Experts make way for this much, unless another is asked for.
HOST_GB_PER_S = 60  # what a desktop's two channels of DDR5 are estimated to give
_HOST_SHARE = 0.9  # of its free memory


def moved_further(policy: Policy, layers: Sequence[Experts], excess: int) -> Policy | None:
    """What to try when a plan is `excess` bytes too large, if anything can still move."""
    if not policy.disk_embedding:  # It costs the least.
        return replace(policy, disk_embedding=True)
    sizes, moved = [layer.experts.nbytes for layer in layers], policy.host_layers
    # The card keeps room for two of them.
    freed = [x - min(count, 2) * max(sizes) for count, x in enumerate(accumulate(sizes, initial=0))]
    enough = (x for x in range(moved + 1, len(freed)) if freed[x] - freed[moved] >= max(excess, 1))
    count = next(enough, len(layers))  # With all of them, the error has the true figure.
    return replace(policy, host_layers=count) if count > moved else None


def with_host_weights(
    plan: Plan, layers: Sequence[Experts], options: EngineOptions, here: bool
) -> Plan:
    """`here` says that the host is this machine, and not that of a card that is only imagined."""
    if not layers:
        return plan
    size = sum(layer.experts.nbytes for layer in layers) * plan.tensor_parallel_size
    available = None
    if here:
        _require_cpu_device(plan)
        available = int(_HOST_SHARE * host_memory() - (options.kv_offloading_size or 0) * 2**30)
        if size > available:
            raise ModelError(
                f"The experts of {counted(len(layers), 'layer')} of {options.model} take "
                f"{format_size(size)} of host memory, and {format_size(max(available, 0))} can be "
                f"spared.\nClose programs, or try a smaller quantization, a lower "
                f"{'--n-cpu-moe' if options.n_cpu_moe else '--max-model-len'} or a smaller model."
            )
    memory = plan.memory
    if plan.device == "cpu":  # It is all one memory.
        memory = replace(memory, available=memory.available - size // plan.tensor_parallel_size)
    host = HostWeights(layers=len(layers), bytes=size, available=available)
    return replace(plan, host_weights=host, memory=memory)


def _require_cpu_device(plan: Plan) -> None:
    """Many recipes for Arc hide it."""
    selector = os.environ.get(SELECTOR)
    shows_cpu = not selector or re.search(r"^!|cpu|opencl|\*:\*", selector, re.IGNORECASE)
    if plan.backend == "sycl" and not shows_cpu:
        raise ModelError(
            f"{plan.model} needs the CPU for the experts that the card has no room for, and "
            f"{SELECTOR} hides it.\nAdd ;opencl:cpu to it, or choose cards with --device."
        )


def with_expert_cache(
    plan: Plan, layers: Sequence[Experts], spare: int, mebibytes: int | None
) -> Plan:
    """The plan was traced with a cache of one. A CPU that stands in for a card gains from none."""
    assert plan.host_weights
    sized, first = [(layer.experts, len(layer.own)) for layer in layers], layers[0]
    before, counts = card_bytes(sized, 1), range(len(first.own) + 1)
    count = max(x for x in counts if card_bytes(sized, x) - before <= spare)
    if mebibytes is not None or plan.device == "cpu":
        each = sum(experts.nbytes // held for experts, held in sized)
        count = min(count, ((mebibytes or 0) << 20) // each)
    more, memory = card_bytes(sized, count) - before, plan.memory
    chosen = sum(layer.experts.nbytes for layer in layers) * first.choices / first.count
    reads = round(chosen * (1 - count / len(first.own)))
    note = (
        f"The experts of {counted(len(layers), 'layer')} are in host memory "
        f"({format_size(plan.host_weights.bytes)}). "
        "The CPU computes those that the device has not cached."
    )
    return replace(
        plan,
        host_weights=replace(plan.host_weights, cached_experts=count, bytes_per_token=reads),
        memory=replace(memory, workspace=memory.workspace + more, total=memory.total + more),
        notes=(*plan.notes, note),
    )
