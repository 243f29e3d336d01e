from benchmarks.xe.assembly import Listing
from benchmarks.xe.reckoning import Demand, Pass
from xrun.kernels import ops
from xrun.kernels.op import Launch
from xrun.kernels.operand import divide_up
from xrun.kernels.source import LANES


def route(op: ops.Route, launch: Launch, listing: Listing, context: int) -> Demand:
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
