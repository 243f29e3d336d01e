from collections.abc import Iterator, Sequence

from benchmarks.xe.assembly import Instruction, Listing, Loop
from benchmarks.xe.demands.elementwise import streamed
from benchmarks.xe.estimate import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up, round_up
from xrun.kernels.op import Launch
from xrun.kernels.runtime.kernel import LANES

_SHARE_TOKENS = 128  # A split of the context is a multiple of this: Reach in layouts.hpp.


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
    """A short context leaves some splits without work."""
    share = round_up(divide_up(tokens, launch.arguments["splits"]), _SHARE_TOKENS)
    return divide_up(tokens, share)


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


def flash_loops(listing: Listing) -> tuple[Loop, list[Loop]]:
    """The loop over chunks, and the loops with dpas inside it that were not wholly unrolled."""
    chunks, *inner = sorted((x for x in listing.all_loops if x.unit == "dpas"), key=len)[::-1]
    return chunks, inner


def dpas_count(code: Sequence[Instruction]) -> int:
    return sum(each.name.startswith("dpas") for each in code)


def _flash_passes(
    op: ops.PagedAttention, launch: Launch, listing: Listing, chunks: float
) -> Iterator[Pass]:
    """The passes of the sub-groups, which in all go through the outer loop `chunks` times."""
    whole, inner = flash_loops(listing)
    runs, subgroups = op.pages.padded_size // LANES, launch.kernel.subgroups
    constants = dict(launch.kernel.constants)
    for_a_run = constants["kQueries"] // 8 // constants["kTeams"]
    for_keys = for_a_run * runs // (2 if op.pages.format.is_integer else 1)
    for_values = for_a_run * divide_up(runs, subgroups) * subgroups
    softmax = whole.start + next(at for at, x in enumerate(whole.code) if x.name == "math.exp")
    for loop in inner:
        turns = (for_keys if loop.start < softmax else for_values) / dpas_count(loop.code)
        yield Pass(loop, loop.loaded, chunks * turns * loop.loaded)
    inside = {at for loop in inner for at in range(loop.start, loop.start + len(loop))}
    rest = Loop(tuple(x for at, x in enumerate(whole.code, whole.start) if at not in inside))
    yield Pass(rest, rest.loaded, chunks * rest.loaded)


def _block_tokens(op: ops.PagedAttention, launch: Launch, length: int) -> list[int]:
    """The cached tokens that each block of queries reads, for one KV head."""
    queries, widest = dict(launch.kernel.constants)["kQueries"], launch.arguments["widest"]
    spans, tokens = len(launch.arguments["spans"]), []
    for first in range(0, widest * op.sharing, queries):
        rows = range(first // op.sharing, min(divide_up(first + queries, op.sharing), widest))
        if op.picks is not None:  # At worst, no two rows pick the same tile.
            tokens.append(min(length, widest * op.picks.shape[1] * LANES))
        else:
            visible = length - widest + rows.stop if op.causal else length
            tokens.append(min(visible, op.window + len(rows) + LANES) if op.window else visible)
    return tokens * spans


def flash_attention(
    op: ops.PagedAttention, launch: Launch, listing: Listing, length: int
) -> Demand:
    subgroups, heads, blocks = (
        launch.kernel.subgroups,
        op.pages.heads,
        _block_tokens(op, launch, length),
    )
    token_bytes = op.pages.pool.shape[3] / LANES  # K and V of one head
    # A block's last chunk costs as much as a full one.
    tiles = heads * sum(round_up(x, _chunk(launch)) // LANES for x in blocks)
    teams = dict(launch.kernel.constants)["kTeams"]
    passes = list(_flash_passes(op, launch, listing, tiles * teams))
    tokens = min(length, op.window + op.segment.widest) if op.window else length
    from_memory = sum(blocks) if op.picks is not None else len(op.segment.spans) * tokens
    written = _splits_written(launch, max(tokens, *blocks) if op.picks is None else max(blocks))
    sums = launch.arguments["partials"].nbytes * written / launch.arguments["splits"]
    groups = heads * len(blocks) * written
    # A dpas takes the same time in integers, where it does twice the products.
    all_dpas = sum(x.turns * dpas_count(x.loop.code) for x in passes)
    return Demand(
        heads * from_memory * token_bytes + op.queries.nbytes + sums,
        passes,
        groups,
        subgroups,
        flops=2 * 8 * LANES * LANES * all_dpas,
        l2_bytes=tiles * LANES * token_bytes + written * op.queries.nbytes + sums,
        other_instructions=groups * subgroups * (len(listing.whole) - len(flash_loops(listing)[0])),
        # Before the loop: the span, and the queries twice for each vector of sixteen.
        exposed_trips=1 + dict(launch.kernel.constants)["kQueries"] // 8,
    )


def join_picks(op: ops.PagedAttention, launch: Launch, listing: Listing, length: int) -> Demand:
    """Each lane makes three trips for each of its tiles, and three for each of its picks."""
    lanes = launch.kernel.subgroups * LANES
    tiles = divide_up(length, LANES)
    picks = launch.arguments["block_rows"] * divide_up(min(tiles, op.picks.shape[1]), lanes)
    nbytes = op.picks.nbytes + launch.arguments["joined"].nbytes
    trips = 3 * (divide_up(tiles, lanes) + picks)
    return Demand(nbytes, groups=launch.groups, parts=launch.kernel.subgroups, exposed_trips=trips)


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
