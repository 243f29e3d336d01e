from benchmarks.xe.assembly import Listing
from benchmarks.xe.estimate import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.op import Launch, Op
from xrun.kernels.runtime.kernel import LANES

# The arguments of which a kernel touches only a few rows. Any other is charged whole.
_INDEXED = {
    "dilated_convolve": ("rings",),
    "embed": ("codes", "scales", "bytes"),
    "pool_keys": ("rings", "page_table", "pool"),
    "recent_tokens": ("histories",),
    "remember": ("rings",),
    "rotary": ("page_table", "pool"),
    "select_path": ("predecessors", "successors"),
}


def streamed(listing: Listing, loaded: float) -> list[Pass]:
    """The loops of a kernel that loads this many bytes, shared out by the size of their loads."""
    loops = listing.loops or [listing.whole]
    total = sum(loop.loaded for loop in loops)
    return [Pass(loop, loop.loaded, loaded * loop.loaded / total) for loop in loops]


def elementwise(op: Op, launch: Launch, listing: Listing, length: int) -> Demand:
    """The default rule: the kernel reads or writes each of its tensors once."""
    indexed = _INDEXED.get(launch.kernel.file, ())
    nbytes = sum(size_of(value) for name, value in launch.arguments.items() if name not in indexed)
    if isinstance(op, ops.Norm) and op.update is not None:
        nbytes += size_of(op.residual)  # The residual is also written back.
    if isinstance(op, ops.Gather):
        nbytes += op.out.rows * op.x[0].nbytes - op.x.nbytes
    if isinstance(op, ops.Rotary):
        nbytes += op.k.shape[:2].numel() * op.pages.pool.shape[3] / LANES  # the new K and V
    # A loop that expands what it reads moves more than it loads.
    passes = streamed(listing, launch.weight_bytes or nbytes)
    return Demand(nbytes, passes, launch.groups, launch.kernel.subgroups)
