from benchmarks.xe.assembly import Listing
from benchmarks.xe.reckoning import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.op import Launch


def delta(op: ops.Delta, launch: Launch, listing: Listing, context: int) -> Demand:
    state, rows = op.states[0, 0].nbytes * len(op.spans), op.spans.rows // len(op.spans)
    loop = max(listing.loops, key=lambda loop: loop.products)
    constants = dict(launch.kernel.constants)
    kept = min(rows, op.states.shape[1])
    return Demand(
        (1 + kept) * state + op.mixed.nbytes + size_of(op.z) + size_of(op.out),
        [Pass(loop, 4 * constants["kKey"] * constants["kColumns"], state * rows)],
        launch.groups,
        launch.kernel.parts,
    )
