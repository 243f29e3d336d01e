from benchmarks.xe.assembly import Listing
from benchmarks.xe.demands.route import steps
from benchmarks.xe.estimate import Demand, Pass
from xrun.kernels import ops
from xrun.kernels.op import Launch


def sample(op: ops.Sample, launch: Launch, listing: Listing, length: int) -> Demand:
    """Assumes top-k and top-p, no skipped block, and few tokens near the cutoff."""
    stage, last = launch.arguments["stage"], launch.arguments["last_stage"]
    fill = max(listing.loops, key=lambda loop: loop.loaded)
    count, choose = (loop for loop in listing.loops if loop.load_width == 128)
    loops = [fill, count, choose][stage : last + 1]
    passes = [Pass(loop, 128, op.logits.nbytes) for loop in loops]
    # Each stage is charged a quarter of all the code for its bins and posts, and two trips.
    stages, parts = last - stage + 1, launch.kernel.subgroups
    passes.append(steps(listing, launch, stages * parts * len(listing.whole) / 4, 2 * stages))
    return Demand(op.logits.nbytes * (len(loops) + (stage == 0)), passes, launch.groups, parts)
