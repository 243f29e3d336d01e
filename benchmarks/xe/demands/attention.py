from benchmarks.xe.assembly import Listing, Loop
from benchmarks.xe.reckoning import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.op import Launch
from xrun.kernels.operand import divide_up
from xrun.kernels.source import LANES


def keys_and_values(listing: Listing) -> tuple[Loop, Loop]:
    """They are the first and the last of the loops that multiply much."""
    most = max(loop.products for loop in listing.loops)
    loops = [loop for loop in listing.loops if 2 * loop.products > most]
    return loops[0], loops[-1]


def _length(op: ops.PagedAttention, context: int) -> int:
    """What a span reads. At the worst, each group that a row picks lies in a tile of its own."""
    most = op.window or (context if op.picks is None else op.picks.shape[1] * LANES)
    return min(context, most) + op.segment.widest


def attention(op: ops.PagedAttention, launch: Launch, listing: Listing, context: int) -> Demand:
    constants, splits = dict(launch.kernel.constants), launch.arguments["splits"]
    length, chunk = _length(op, context), launch.kernel.parts * LANES
    token_bytes = op.pages.pool.shape[3] / LANES  # of one head
    readers = launch.groups / splits
    share = divide_up(divide_up(length, splits), chunk) * chunk
    queries = constants["kRows"] * constants["kHeads"]
    passes = [
        Pass(loop, loop.products / queries * token_bytes / 2 / op.pages.padded_size, total)
        for loop in keys_and_values(listing)
        for total in [readers * length * token_bytes / 2]
    ]
    nbytes = len(op.spans) * op.pages.heads * length * token_bytes
    written = divide_up(length, share)
    nbytes += launch.arguments["partials"].nbytes * written / splits
    return Demand(nbytes, passes, readers * written, launch.kernel.parts)


def merge(op: ops.PagedAttention, launch: Launch, listing: Listing, context: int) -> Demand:
    """Each block takes a trip for its first split and its gate, and one for each eight more."""
    splits, chunk = launch.arguments["splits"], launch.kernel.parts * LANES
    length = _length(op, context)
    written = divide_up(length, divide_up(divide_up(length, splits), chunk) * chunk)
    loop, blocks = max(listing.loops, key=lambda x: x.loaded), op.out.rows * op.out.blocks
    nbytes = launch.arguments["partials"].nbytes * written / splits + size_of(op.gate)
    trips = blocks * (1 + divide_up(written - 1, 8))
    passes = [Pass(loop, loop.in_flight, trips * loop.in_flight)]
    return Demand(nbytes + size_of(op.out), passes, launch.groups, launch.kernel.parts)
