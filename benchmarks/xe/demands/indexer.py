from benchmarks.xe.assembly import Listing
from benchmarks.xe.estimate import Demand, Pass
from xrun.kernels import ops
from xrun.kernels.op import Launch

_HELD_KEYS = 2  # kHeld in score_groups.cpp
_SEARCHES = 32  # pick_tiles.cpp counts the scores once for each bit, and once more for ties.
_CACHED_BYTES = 64 << 10  # A row's scores up to this size stay in a core's own cache.


def _scores(op: ops.PickTiles, length: int) -> int:
    """The scores of all rows, each taken as its sequence's last. Zero if all groups are picked."""
    groups = length // op.pages.ratio
    return len(op.queries) * groups if groups > op.budget else 0


def score_groups(op: ops.PickTiles, launch: Launch, listing: Listing, length: int) -> Demand:
    """Each row fetches every key of its sequence, and runs its inner loop once for each head."""
    (rows, heads, _), scores = op.queries.shape, _scores(op, length)
    key_bytes, head = op.pages.keys[0, 0].nbytes, listing.loops[-1]
    turns = scores / _HELD_KEYS
    around = len(listing.around(head)) - len(head)
    # The queries are cached, so only the keys take a trip.
    passes = [Pass(head, head.loaded, turns * heads * head.loaded, fresh=1 / heads)]
    return Demand(
        scores / rows * min(len(op.spans), rows) * key_bytes + 4 * scores + op.queries.nbytes,
        passes,
        launch.groups,
        launch.kernel.subgroups,
        l2_bytes=scores * key_bytes,
        other_instructions=turns * around,
        exposed_trips=2,
    )


def pick_tiles(op: ops.PickTiles, launch: Launch, listing: Listing, length: int) -> Demand:
    """The kernel searches a row's scores bit by bit, then reads them three times to list picks."""
    nbytes, count, threads = 4 * _scores(op, length), listing.loops[0], launch.kernel.subgroups
    reads, is_cached = _SEARCHES + 3, nbytes / len(op.queries) <= _CACHED_BYTES
    return Demand(
        nbytes + op.picks.nbytes,
        [Pass(count, count.loaded, reads * nbytes, fresh=1 / reads if is_cached else 1)],
        launch.groups,
        threads,
        other_instructions=launch.groups * threads * len(listing.whole),
        exposed_trips=2 + _SEARCHES * (nbytes > 0),  # Each search ends at a barrier.
    )
