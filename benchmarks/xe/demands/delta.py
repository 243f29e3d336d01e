import math

from benchmarks.xe.assembly import Listing, Loop
from benchmarks.xe.estimate import Demand, Pass, size_of
from xrun.kernels import ops
from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.op import Launch
from xrun.kernels.runtime.kernel import LANES


def _turns(loop: Loop, count: float, waits: int = 0) -> Pass:
    """`count` iterations, each with whole round trips for its loads and `waits` for addresses."""
    trips = math.ceil(loop.loaded / loop.in_flight) + waits
    return Pass(loop, loop.loaded, count * loop.loaded, fresh=trips * loop.in_flight / loop.loaded)


def _products(passes: list[Pass]) -> float:
    return sum(2 * x.loop.products * x.total / x.step for x in passes if x.loop.unit == "dpas")


def _tiles(op: ops.Delta) -> int:
    """The tiles in each span. A report's spans all have the same length."""
    return divide_up(op.spans.rows // len(op.spans), LANES)


def convolve(op: ops.Convolve, launch: Launch, listing: Listing, length: int) -> Demand:
    spans, rows, (taps, channels) = len(op.spans), op.spans.rows, op.weight.shape
    heads, parts = divide_up(channels, op.key_size), launch.kernel.subgroups
    kept = min(rows // spans, op.rings.shape[1])
    row, ring = max(listing.loops, key=len), listing.loops[-1]
    is_long = rows // spans > parts
    return Demand(
        (2 * rows + spans * (taps - 1 + kept) + taps) * channels * 4,
        [_turns(row, rows * heads, waits=1 + is_long), _turns(ring, spans * kept * heads)],
        launch.groups if is_long else spans * heads,
        min(rows // spans, parts),
    )


def delta(op: ops.Delta, launch: Launch, listing: Listing, length: int) -> Demand:
    """Assumes that the previous step accepted every draft, which costs the most.

    A step without drafts gets the mean of the steps between two writes of the state.
    """
    spans, (heads, values, _) = len(op.spans), op.states.shape[1:]
    rows = 0 if launch.arguments["scanned"] else op.spans.rows // spans
    drafts = 0 if op.prompts else rows - 1
    writes, replayed, noted = 1.0, float(drafts), float(drafts)
    if rows == 1 and not op.prompts:
        writes, replayed = 1 / (op.deferred + 1), op.deferred / 2
        noted = 1 - writes
    note = op.pending[0, :, 0].nbytes
    state = op.states[0].nbytes * spans * (rows > 0)
    columns = spans * heads * values / dict(launch.kernel.constants)["kColumns"]
    replay, row = sorted(listing.loops, key=lambda loop: loop.products)[-2:]
    each = (op.mixed.nbytes + size_of(op.z) + size_of(op.out)) / op.spans.rows
    return Demand(
        (1 + writes) * state + (each * rows + (replayed + noted) * note) * spans,
        [
            _turns(row, columns * (rows + (rows > 0))),  # Fetching the state is one more row.
            _turns(replay, columns * replayed),
            _turns(listing.loops[-1], spans * heads * rows),
        ],
        launch.groups,
        launch.kernel.subgroups,
    )


def delta_prepare(op: ops.Delta, launch: Launch, listing: Listing, length: int) -> Demand:
    (heads, _, size), (keys, solve) = op.states.shape[1:], listing.loops
    tiles = len(op.spans) * _tiles(op)
    passes = [_turns(keys, tiles * op.key_heads * size / LANES), _turns(solve, tiles * heads)]
    read = op.spans.rows * 2 * (op.key_heads * size + heads) * 4
    written = sum(size_of(launch.arguments[name]) for name in ("of_keys", "of_heads"))
    return Demand(read + written, passes, tiles * op.key_heads, 1, _products(passes))


def delta_scan(op: ops.Delta, launch: Launch, listing: Listing, length: int) -> Demand:
    (loop,), parts = listing.loops, launch.kernel.subgroups
    passes = [_turns(loop, launch.groups * parts * _tiles(op))]
    prepared = sum(size_of(launch.arguments[name]) for name in ("of_keys", "of_heads"))
    states = 2 * op.states[0].nbytes * len(op.spans)
    nbytes = prepared + states + 2 * size_of(op.z) + size_of(op.out)  # V has the size of z.
    return Demand(nbytes, passes, launch.groups, parts, _products(passes))
