from benchmarks.xe.assembly import Listing
from benchmarks.xe.reckoning import Demand, Pass
from xrun.kernels import ops
from xrun.kernels.op import Launch
from xrun.kernels.operand import divide_up
from xrun.kernels.source import LANES


def attention(op: ops.PagedAttention, launch: Launch, listing: Listing, context: int) -> Demand:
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
