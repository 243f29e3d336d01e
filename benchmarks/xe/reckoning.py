"""A launch's time on a B70, reckoned from its sizes and its assembly. Nothing here is measured.

A launch takes the largest of its bytes over the bandwidth, its instructions over the ALUs' rate,
its products over the matrix units' rate, and its serial trips to memory times their latency. A gap
follows it. Bytes that a launch reads twice count once for the bandwidth, and twice for the trips.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from benchmarks.xe.assembly import Listing, Loop
from xrun.kernels import ops
from xrun.kernels.op import HostCall, Launch, Op
from xrun.kernels.operand import Operand, divide_up
from xrun.kernels.packed import Format
from xrun.kernels.source import LANES

BYTES_PER_S, CORES, ENGINES_PER_CORE, THREADS = 560e9, 32, 8, 2048


class Case(NamedTuple):
    """The bandwidth and the FLOPS are owners' reports. Latencies and gaps are assumptions."""

    cycles: float  # for each instruction
    hertz: float
    latency_s: float
    gap_s: float
    flops: float  # in 16 bits; twice that in 8


CASES = {
    "good": Case(1, 2.8e9, 0.25e-6, 2e-6, 140e12),
    "poor": Case(1.5, 2.5e9, 0.45e-6, 4e-6, 125e12),
}


class Pass(NamedTuple):
    """A loop that streams through memory."""

    loop: Loop
    step: float  # bytes of the stream in one iteration
    total: float  # over all threads
    rows: int = 0  # that a matmul's loop serves
    fresh: float = 1  # the share of its loads that miss the core's own cache

    @property
    def per_64_bytes(self) -> float:
        return len(self.loop) * 64 / self.step

    @property
    def in_flight(self) -> float:
        return min(self.step, self.loop.in_flight)


@dataclass(frozen=True)
class Demand:
    nbytes: float
    passes: list[Pass] = field(default_factory=list)
    groups: float = 1  # that have work
    parts: int = 1
    flops: float = 0  # on the matrix units, as if in 16 bits

    def limits(self, case: Case) -> dict[str, float]:
        """Seconds, by what would bound it."""
        threads = self.groups * self.parts
        engines = min(CORES * ENGINES_PER_CORE, self.groups * min(self.parts, ENGINES_PER_CORE))
        instructions = sum(each.total / 64 * each.per_64_bytes for each in self.passes)
        trips = sum(x.total * x.fresh / x.in_flight for x in self.passes) / min(threads, THREADS)
        return {
            "bytes": self.nbytes / BYTES_PER_S,
            "ALU": instructions * case.cycles / case.hertz / engines,
            "latency": max(trips, 1) * case.latency_s,
            "matrix": self.flops / case.flops,
        }

    def seconds(self, case: Case) -> float:
        return max(self.limits(case).values()) + case.gap_s


def of_host_call(op: Op, call: HostCall, context: int) -> Demand:
    if isinstance(op, ops.PagedAttention):
        rows, heads, size = op.queries.shape
        return Demand(4 * op.queries.nbytes, flops=4 * rows * (context + rows) * heads * size)
    tensors = [x for x in (*call.call.args, *call.call.keywords.values()) if isinstance(x, Tensor)]
    if call.name == "convert":
        return Demand(1.5 * tensors[0].nbytes)
    x, weight = tensors[:2]
    return Demand(sum(each.nbytes for each in tensors), flops=2 * len(x) * weight.numel())


def of_launch(op: Op, launch: Launch, listing: Listing, context: int) -> Demand:
    """`context` is the length of each sequence before the step."""
    model = {"matmul": _matmul, "attention": _attention, "delta": _delta, "route": _route}
    return model.get(launch.kernel.file, _elementwise)(op, launch, listing, context)


def matmul_passes(launch: Launch, listing: Listing, rows: int, nbytes: float) -> Iterator[Pass]:
    """The bodies through which that many rows go, each reading `nbytes` of codes."""
    constants = dict(launch.kernel.constants)
    heights = [constants["kRows"]]
    while heights[0] > 1:  # as in multiply_some
        heights.insert(0, heights[0] - (2 if heights[0] > 4 else 1))
    unit = listing.whole.unit
    found = {x.products: x for x in sorted(listing.loops, key=len) if x.products and x.unit == unit}
    loops = [found[products] for products in sorted(found)[-len(heights) :]]
    bits = Format(constants["Weight"]).bits
    whole, rest = divmod(rows, heights[-1])
    for count, times in ((heights[-1], whole), (rest, int(rest > 0))):
        height, loop = next(x for x in zip(heights, loops, strict=True) if x[0] >= count)
        if times:
            yield Pass(loop, loop.products / height * bits / 8, times * nbytes, height)


def _matmul(op: ops.Matmul, launch: Launch, listing: Listing, context: int) -> Demand:
    runs, experts = Counter({op.x.rows: 1.0}), 1
    if routing := op.routing:
        # Each row chooses its experts at random.
        (rows, choices), experts = routing.places.shape, routing.expert_count
        runs = _binomial(rows, choices / routing.all_experts, experts)
    passes = [
        each
        for rows, count in runs.items()
        for each in matmul_passes(launch, listing, rows, count * op.weight.codes.nbytes / experts)
    ]
    bits = op.weight.format.bits
    on_matrix = sum(2 * x.total * 8 / bits * x.rows for x in passes if x.loop.unit == "dpas")
    return Demand(
        op.weight.nbytes / experts * runs.total() + _size(op.x) + _size(op.out),
        passes,
        launch.groups * (runs.total() / len(routing.runs) if routing else 1),
        launch.kernel.parts,
        on_matrix / (2 if op.rounded else 1),
    )


def _attention(op: ops.PagedAttention, launch: Launch, listing: Listing, context: int) -> Demand:
    constants, splits = dict(launch.kernel.constants), launch.arguments["splits"]
    length, chunk = context + op.segment.widest, launch.kernel.parts * LANES
    token_bytes = op.pages.pool.shape[3] / LANES  # of one head
    readers = launch.groups / splits
    share = divide_up(divide_up(length, splits), chunk) * chunk
    queries = constants["kRows"] * constants["kHeads"]
    # The keys' loop and the values' have the most products.
    passes = [
        Pass(loop, loop.products / queries * token_bytes / 2 / op.pages.padded_size, total)
        for loop in sorted(listing.loops, key=lambda loop: loop.products)[-2:]
        for total in [readers * length * token_bytes / 2]
    ]
    nbytes = len(op.spans) * op.pages.heads * length * token_bytes
    return Demand(nbytes, passes, readers * divide_up(length, share), launch.kernel.parts)


def _delta(op: ops.Delta, launch: Launch, listing: Listing, context: int) -> Demand:
    state, rows = op.states[0, 0].nbytes * len(op.spans), op.spans.rows // len(op.spans)
    loop = max(listing.loops, key=lambda loop: loop.products)
    constants = dict(launch.kernel.constants)
    kept = min(rows, op.states.shape[1])
    return Demand(
        (1 + kept) * state + op.mixed.nbytes + _size(op.z) + _size(op.out),
        [Pass(loop, 4 * constants["kKey"] * constants["kColumns"], state * rows)],
        launch.groups,
        launch.kernel.parts,
    )


def _route(op: ops.Route, launch: Launch, listing: Listing, context: int) -> Demand:
    """Each choice reads a row's logits. Then each thread with experts reads all pairs, twice."""
    parts, (rows, choices) = launch.kernel.parts, op.out.places.shape
    choosing, sorting = listing.loops[0], listing.loops[-1]
    logits = op.logits.nbytes * max(parts / rows, 1)
    pairs = op.out.sources.nbytes * divide_up(op.out.expert_count, LANES)
    passes = [
        Pass(choosing, choosing.loaded, choices * logits, fresh=1 / choices),
        Pass(sorting, sorting.loaded, 2 * pairs, fresh=sorting.loaded / 64 / 2),
    ]
    return Demand(op.logits.nbytes, passes, launch.groups, parts)


def _elementwise(op: Op, launch: Launch, listing: Listing, context: int) -> Demand:
    """It touches each of its tensors once, and its loops share that evenly."""
    indexed = ("pool", "page_table", "rings", "histories", "masks", "keys", "values")
    indexed += ("codes", "scales", "zeros") * isinstance(op, ops.Embed)
    nbytes = sum(_size(value) for name, value in launch.arguments.items() if name not in indexed)
    loops = listing.loops or [listing.whole]
    # A loop that expands what it reads moves more than it loads.
    growth = nbytes / launch.weight_bytes if launch.weight_bytes else 1
    total = sum(loop.loaded for loop in loops)
    passes = [Pass(x, x.loaded, nbytes / growth * x.loaded / total) for x in loops]
    return Demand(nbytes, passes, launch.groups, launch.kernel.parts)


def _size(value: object) -> int:
    if isinstance(value, Operand):
        return sum(map(_size, vars(value).values()))
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0


def _binomial(trials: int, chance: float, experts: int) -> Counter:
    """How many experts get each count of rows."""
    counts = Counter()
    for rows in range(1, trials + 1):
        ways = math.lgamma(trials + 1) - math.lgamma(rows + 1) - math.lgamma(trials - rows + 1)
        share = math.exp(ways + rows * math.log(chance) + (trials - rows) * math.log1p(-chance))
        if share > 1e-6:
            counts[rows] = experts * share
    return counts
