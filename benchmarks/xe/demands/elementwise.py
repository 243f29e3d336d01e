from benchmarks.xe.assembly import Listing
from benchmarks.xe.reckoning import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.op import Launch, Op


def elementwise(op: Op, launch: Launch, listing: Listing, context: int) -> Demand:
    """It touches each of its tensors once, and its loops share that evenly."""
    indexed = ("pool", "page_table", "rings", "histories", "masks", "keys", "values")
    indexed += ("predecessors", "successors")
    indexed += ("codes", "scales", "bytes") * isinstance(op, ops.Embed)
    nbytes = sum(size_of(value) for name, value in launch.arguments.items() if name not in indexed)
    if isinstance(op, ops.Norm) and op.update is not None:
        nbytes += size_of(op.residual)  # It is written back.
    if isinstance(op, ops.Gather):
        nbytes += op.out.rows * op.x[0].nbytes - op.x.nbytes
    loops = listing.loops or [listing.whole]
    # A loop that expands what it reads moves more than it loads.
    growth = nbytes / launch.weight_bytes if launch.weight_bytes else 1
    total = sum(loop.loaded for loop in loops)
    passes = [Pass(x, x.loaded, nbytes / growth * x.loaded / total) for x in loops]
    return Demand(nbytes, passes, launch.groups, launch.kernel.parts)
