from benchmarks.xe.assembly import Listing, Loop
from benchmarks.xe.demands.elementwise import streamed
from benchmarks.xe.estimate import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.op import Launch
from xrun.kernels.runtime.kernel import LANES


def _cache_loops(listing: Listing) -> list[Loop]:
    """The loops over the KV cache, which load and multiply at least 16 channels of 16 tokens."""
    return [loop for loop in listing.loops if min(loop.products, loop.loaded) >= LANES**2]


def keys_and_values(listing: Listing) -> tuple[Loop, Loop]:
    loops = _cache_loops(listing)
    return loops[0], loops[-1]


def _read_tokens(op: ops.PagedAttention, length: int) -> int:
    """The cached tokens that a span reads. At worst, each picked group has a tile of its own."""
    if op.picks is not None:
        return min(length, op.picks.shape[1] * LANES)
    return min(length, op.window + op.segment.widest) if op.window else length


def _chunk(launch: Launch) -> int:
    """The tokens that a work-group takes at once: a tile for each sub-group of a team."""
    return launch.kernel.subgroups // dict(launch.kernel.constants).get("kTeams", 1) * LANES


def _splits_written(launch: Launch, tokens: int) -> int:
    """A split has whole chunks, so a short context leaves some without work."""
    splits, chunk = launch.arguments["splits"], _chunk(launch)
    return divide_up(tokens, divide_up(divide_up(tokens, splits), chunk) * chunk)


def attention(op: ops.PagedAttention, launch: Launch, listing: Listing, length: int) -> Demand:
    constants, splits = dict(launch.kernel.constants), launch.arguments["splits"]
    tokens, parts, size = _read_tokens(op, length), launch.kernel.subgroups, op.pages.padded_size
    token_bytes = op.pages.pool.shape[3] / LANES  # K and V of one head
    readers, queries = launch.groups / splits, constants["kRows"] * constants["kHeads"]
    read, loops = readers * tokens * token_bytes, keys_and_values(listing)
    passes = [Pass(x, x.products / queries * token_bytes / 2 / size, read / 2) for x in loops]
    written, chunks = _splits_written(launch, tokens), divide_up(tokens, _chunk(launch))
    sums = launch.arguments["partials"].nbytes / splits  # the partial sums of one split
    each_chunk = listing.around(*loops)
    if each_chunk.store_sizes:  # The sums grow in global memory: later chunks read and write them.
        sums *= 2 * chunks - written
    else:
        sums *= written
    around = len(each_chunk) - sum(map(len, _cache_loops(listing)))  # the softmax, above all
    return Demand(
        len(op.spans) * op.pages.heads * tokens * token_bytes + sums,
        passes,
        readers * written,
        parts,
        flops=4 * readers * queries * tokens * size,
        l2_bytes=read + sums,
        other_instructions=readers * chunks * parts * around,
    )


def merge(op: ops.PagedAttention, launch: Launch, listing: Listing, length: int) -> Demand:
    """Each block takes a trip for its first split and its gate, and one for each eight more."""
    written = _splits_written(launch, _read_tokens(op, length))
    loop, blocks = max(listing.loops, key=lambda x: x.loaded), op.out.rows * op.out.blocks
    sums = launch.arguments["partials"].nbytes * written / launch.arguments["splits"]
    trips = blocks * (1 + divide_up(written - 1, 8))
    passes = [Pass(loop, loop.in_flight, trips * loop.in_flight)]
    nbytes = sums + size_of(op.gate) + size_of(op.out)
    return Demand(nbytes, passes, launch.groups, launch.kernel.subgroups)


def unpage(op: ops.PagedAttention, launch: Launch, listing: Listing, length: int) -> Demand:
    """The kernel copies the sequence's KV cache, from `origin` on, out of its pages."""
    tokens = op.pages.heads * (op.segment.start + len(op.queries) - launch.arguments["origin"])
    read = tokens * op.pages.pool.shape[3] / LANES
    written = tokens * 2 * op.pages.padded_size * launch.arguments["keys"].element_size()
    return Demand(read + written, streamed(listing, read), launch.groups, launch.kernel.subgroups)
