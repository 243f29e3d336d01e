import math
from collections import Counter
from collections.abc import Iterator

from benchmarks.xe.assembly import Listing, Loop
from benchmarks.xe.demands.elementwise import streamed
from benchmarks.xe.estimate import Demand, Pass, size_of
from benchmarks.xe.hardware import GATHER_TURNS
from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.packed import PANEL, Format
from xrun.kernels.op import Launch
from xrun.kernels.runtime.kernel import LANES

_LINE_BYTES = 64
_CACHED_INPUT_BYTES = 32 << 10  # An input up to this size stays in a core's own cache.
# A thread's arguments and its first weights come before the loop. The barrier with the sum through
# local memory, and the store, come after it.
_EXPOSED_TRIPS = 4


def _exposed_trips(op: ops.Matmul) -> int:
    """A codebook is copied to local memory before the first weights are asked for."""
    return _EXPOSED_TRIPS + (2 if op.weight.format.codebook else 0)


def matmul_passes(launch: Launch, listing: Listing, rows: int, nbytes: float) -> Iterator[Pass]:
    """The matmul loops that serve `rows` rows. Each pass reads `nbytes` of weight codes."""
    constants = dict(launch.kernel.constants)
    heights = [constants["kRows"]]
    if constants["Matrix"] != "void":
        heights.insert(0, 8)
    while 1 < heights[0] < 8:  # as in multiply_some
        heights.insert(0, heights[0] - (2 if heights[0] > 4 else 1))
    unit = listing.whole.unit
    multiplying = (x for x in sorted(listing.loops, key=len) if x.products and x.unit == unit)
    found = {(x.products, x.loaded): x for x in multiplying}
    hottest = [found[key] for key in sorted(found)[-len(heights) :]]
    loops = sorted(hottest, key=lambda loop: loop.products / loop.loaded)
    format = Format(constants["Weight"])
    bits, turns = format.bits, GATHER_TURNS[constants["kCopies"]] if format.codebook else 1
    # With stored zeros, nibbles take a second product on the matrix units.
    repeats = 2 if unit == "dpas" and bits == 4 and constants["kZeros"] else 1
    # Each half has a product. So may the sum of its inputs, which a panel's two tiles share.
    if constants["kSubblock"] == 16:
        repeats = {"dpas": 2 + constants["kOffsets"], "dp4a": 1.25, "mad": 1}[unit]
    whole, rest = divmod(rows, heights[-1])
    for count, times in ((heights[-1], whole), (rest, int(rest > 0))):
        height, loop = next(x for x in zip(heights, loops, strict=True) if x[0] >= count)
        if times:
            step = loop.products / repeats / height * bits / 8
            yield Pass(loop, step, times * nbytes, height, gather_turns=turns)


def _runs(op: ops.Matmul) -> tuple[Counter, int]:
    """How many weights multiply each count of rows, and how many weights there are."""
    if not op.routing:
        return Counter({op.x.rows: 1.0}), 1
    # Each row chooses its experts at random.
    (rows, choices), experts = op.routing.places.shape, op.routing.expert_count
    runs = _binomial(rows, choices / op.routing.all_experts, experts)
    if op.shared:
        runs[rows] += 1
    return runs, experts


def matmul(op: ops.Matmul, launch: Launch, listing: Listing, length: int) -> Demand:
    routing, (runs, experts) = op.routing, _runs(op)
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
        runs.total() * panels if routing else launch.groups,
        launch.kernel.subgroups,
        on_matrix / (2 if op.rounded else 1),
        l2_bytes=bodies * op.weight.nbytes / experts + input_bytes,
        other_instructions=_outside_loops(launch, listing, bodies * panels, row_reads),
        exposed_trips=_exposed_trips(op),
    )


def _outside_loops(launch: Launch, listing: Listing, bodies: float, rows: float) -> float:
    """The instructions with which threads start, set up each body, and sum and write each row."""
    (code, spans), parts = listing.parsed, launch.kernel.subgroups
    first = next(loop for loop in listing.loops if loop.products)
    starting = min(span.start for span in spans)
    # A loop that copies a codebook runs once for each sixteen entries, and not for each body.
    copying = 0
    if book := Format(dict(launch.kernel.constants)["Weight"]).codebook:
        starting = min(span.start for span in spans if first.start in span)
        copying = sum(len(x) for x in spans if x.stop <= starting) * len(book.entries) / LANES
    barrier = next(at for at in range(first.start, len(code)) if code[at].name == "send.gtwy")
    # The compiler may have unrolled the loop over a thread's rows.
    unrolled = (len(code) - barrier) / divide_up(dict(launch.kernel.constants)["kRows"], parts)
    summing = max((len(span) for span in spans if span.start > barrier), default=0)
    setting_up = launch.groups * starting + bodies * (first.start - starting)
    return parts * setting_up + bodies * copying + rows * max(summing, unrolled)


def gemm_loop(listing: Listing) -> Loop:
    return max((loop for loop in listing.loops if loop.unit == "dpas"), key=lambda x: x.products)


def gemm(op: ops.Matmul, launch: Launch, listing: Listing, length: int) -> Demand:
    constants, given, loop = dict(launch.kernel.constants), launch.arguments, gemm_loop(listing)
    (runs, experts), held, parts = _runs(op), constants["kRows"], launch.kernel.subgroups
    group_rows = parts // (given["splits"] * given["across"]) * held
    columns = divide_up(op.panels, given["across"])

    def pieces(size: int) -> float:
        return sum(divide_up(rows, size) * count for rows, count in runs.items())

    # A sub-group multiplies all of its rows, even those past the last one. With shared weights,
    # so does a work-group.
    whole = group_rows if constants["kSharers"] > 1 else held
    products = pieces(whole) * whole * op.panels * PANEL * op.weight.width
    input_bytes = size_of(given["packed"]) + size_of(given["packed_scales"])
    weight_bytes = op.weight.nbytes / experts
    threads = pieces(group_rows) * columns * parts
    # Outside the product, a loop writes each row, and a loop inside that one sums the splits.
    others = [x for x in listing.all_loops if x.unit != "dpas"]
    writing = [len(x) for x in others if x.store_sizes]
    summing = max(len(x) for x in others if not x.store_sizes)
    each_row = max(writing) + (given["splits"] - 1) * summing
    streamed_bytes = products / loop.products * loop.loaded
    turns = GATHER_TURNS[1] if op.weight.format.codebook else 1
    each_thread = len(listing.whole) - len(loop) - sum(writing)
    return Demand(
        weight_bytes * runs.total() + input_bytes + size_of(op.out),
        [Pass(loop, loop.loaded, streamed_bytes, held, gather_turns=turns)],
        runs.total() * columns if op.routing else launch.groups,
        parts,
        flops=products * (1 if constants["Factor"] == "int8" else 2),
        l2_bytes=pieces(group_rows) * weight_bytes
        + columns * input_bytes * pieces(held) * held / given["stride"],
        other_instructions=threads * each_thread + op.out.rows * op.out.blocks * each_row,
        exposed_trips=_exposed_trips(op),
    )


def gemm_input(op: ops.Matmul, launch: Launch, listing: Listing, length: int) -> Demand:
    """Rounding to int8 reads the input twice: for its largest value, and then from the cache."""
    constants, given = dict(launch.kernel.constants), launch.arguments
    read = op.out.rows * op.x.values[0].nbytes
    loaded = 2 * read if constants["Factor"] == "int8" else read
    nbytes = op.x.values.nbytes + size_of(given["packed"]) + size_of(given["packed_scales"])
    passes = streamed(listing, loaded)
    return Demand(nbytes, passes, launch.groups, launch.kernel.subgroups, l2_bytes=read)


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
