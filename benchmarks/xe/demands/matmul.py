import math
from collections import Counter
from collections.abc import Iterator

from benchmarks.xe.assembly import Listing
from benchmarks.xe.demands.elementwise import streamed
from benchmarks.xe.estimate import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.packed import Format
from xrun.kernels.op import Launch

_LINE_BYTES = 64
_CACHED_INPUT_BYTES = 32 << 10  # An input up to this size stays in a core's own cache.
# A thread's arguments and its first weights come before the loop. The barrier with the sum through
# local memory, and the store, come after it.
_EXPOSED_TRIPS = 4


def matmul_passes(launch: Launch, listing: Listing, rows: int, nbytes: float) -> Iterator[Pass]:
    """The matmul loops that serve `rows` rows. Each pass reads `nbytes` of weight codes."""
    constants = dict(launch.kernel.constants)
    heights = [constants["kRows"]]
    if constants["Matrix"] != "void":
        heights.insert(0, 8)
    while 1 < heights[0] < 8:  # as in multiply_some
        heights.insert(0, heights[0] - (2 if heights[0] > 4 else 1))
    unit = listing.whole.unit
    found = {x.products: x for x in sorted(listing.loops, key=len) if x.products and x.unit == unit}
    loops = [found[products] for products in sorted(found)[-len(heights) :]]
    bits = Format(constants["Weight"]).bits
    # With stored zeros, nibbles take a second product on the matrix units.
    repeats = 2 if unit == "dpas" and bits == 4 and constants["kZeros"] else 1
    if constants["kSubblock"] == 16:  # Each half has a product, and so may the sum of its inputs.
        repeats = (
            2 * (1 + constants["kOffsets"]) if unit == "dpas" else 1.25 if unit == "dp4a" else 1
        )
    whole, rest = divmod(rows, heights[-1])
    for count, times in ((heights[-1], whole), (rest, int(rest > 0))):
        height, loop = next(x for x in zip(heights, loops, strict=True) if x[0] >= count)
        if times:
            yield Pass(loop, loop.products / repeats / height * bits / 8, times * nbytes, height)


def matmul(op: ops.Matmul, launch: Launch, listing: Listing, length: int) -> Demand:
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
    # Each body of rows goes through all of one expert's panels, a work-group for each.
    bodies = sum(each.total for each in passes) * experts / op.weight.codes.nbytes
    panels = launch.arguments["panels"]
    row_reads = sum(rows * count for rows, count in runs.items()) * panels
    read = (op.x.codes, op.x.scales) if op.rounded else (op.x.values,)
    input_bytes = sum(map(size_of, read))
    if input_bytes > _CACHED_INPUT_BYTES:
        input_bytes *= row_reads / op.x.rows * (2 if op.gated else 1)
    return Demand(
        op.weight.nbytes / experts * runs.total() + size_of(op.x) + size_of(op.out),
        passes,
        launch.groups * (runs.total() / len(routing.runs) if routing else 1),
        launch.kernel.subgroups,
        on_matrix / (2 if op.rounded else 1),
        l2_bytes=bodies * op.weight.nbytes / experts + input_bytes,
        other_instructions=_outside_loops(launch, listing, bodies * panels, row_reads),
        exposed_trips=_EXPOSED_TRIPS,
    )


def _outside_loops(launch: Launch, listing: Listing, bodies: float, rows: float) -> float:
    """The instructions with which threads start, set up each body, and sum and write each row."""
    (code, spans), parts = listing.parsed, launch.kernel.subgroups
    first = next(loop for loop in listing.loops if loop.products)
    starting = min(span.start for span in spans)
    barrier = next(at for at in range(first.start, len(code)) if code[at].name == "send.gtwy")
    # The compiler may have unrolled the loop over a thread's rows.
    unrolled = (len(code) - barrier) / divide_up(dict(launch.kernel.constants)["kRows"], parts)
    summing = max((len(span) for span in spans if span.start > barrier), default=0)
    setting_up = launch.groups * starting + bodies * (first.start - starting)
    return parts * setting_up + rows * max(summing, unrolled)


def _binomial(trials: int, chance: float, experts: int) -> Counter:
    """How many experts get each count of rows."""
    counts = Counter()
    for rows in range(1, trials + 1):
        ways = math.lgamma(trials + 1) - math.lgamma(rows + 1) - math.lgamma(trials - rows + 1)
        share = math.exp(ways + rows * math.log(chance) + (trials - rows) * math.log1p(-chance))
        if share > 1e-6:
            counts[rows] = experts * share
    return counts


def matmul_epilogue(op: ops.Matmul, launch: Launch, listing: Listing, length: int) -> Demand:
    """The kernel reads torch's product for one tile, and writes that tile of the output."""
    read = size_of(launch.arguments["product"])
    written = size_of(op.out) * launch.arguments["panels"] / op.weight.panels
    loop = max(listing.loops, key=len)
    return Demand(
        read + written, [Pass(loop, loop.loaded, read)], launch.groups, launch.kernel.subgroups
    )


def dequantize(op: ops.Matmul, launch: Launch, listing: Listing, length: int) -> Demand:
    """The kernel's stores lie a row apart, so even a narrow store costs a whole cache line."""
    width = min(max(listing.whole.store_sizes), _LINE_BYTES)
    written = size_of(launch.arguments["out"]) * _LINE_BYTES / width
    passes = streamed(listing, launch.weight_bytes)
    return Demand(launch.weight_bytes + written, passes, launch.groups, launch.kernel.subgroups)
