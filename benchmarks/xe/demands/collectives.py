"""The kernels that exchange rows between cards, and the norm, which may receive a sum."""

from dataclasses import replace

from benchmarks.xe.assembly import Listing
from benchmarks.xe.demands.elementwise import elementwise, streamed
from benchmarks.xe.estimate import Demand, size_of
from xrun.kernels import ops
from xrun.kernels.layouts.packed import FLOATS
from xrun.kernels.op import Launch, Op
from xrun.kernels.ops.collectives import Destination

_TRIPS_OF_A_WAIT = 2  # for the count of exchanges, and then for all the peers' flags at once
_MIXTURE = ("results", "weights", "places", "shared")


def send(op: Op, launch: Launch, listing: Listing, length: int) -> Demand:
    given, ranks = launch.arguments, dict(launch.kernel.constants)["kRanks"]
    part = _part_bytes(launch, given["width"])
    read = sum(size_of(given[name]) for name in _MIXTURE) or 4 * _values(launch, given["width"])
    peer_bytes, trips = part * (ranks - 1), 1  # The count of exchanges is read first.
    if given["route"] != Destination.ALL:
        peer_bytes /= ranks
    if given["route"] == Destination.ALL_FROM_OWNER:
        read, trips = part, _TRIPS_OF_A_WAIT  # An owner sums its share of the rows.
    # Its peers write as much into this card's memory as it writes into theirs.
    return replace(
        _streaming(launch, listing, read, part + peer_bytes, trips), peer_bytes=peer_bytes
    )


def receive(op: Op, launch: Launch, listing: Listing, length: int) -> Demand:
    given, ranks = launch.arguments, dict(launch.kernel.constants)["kRanks"]
    written = 4 * _values(launch, given["width"]) * (ranks if given["edges"] is not None else 1)
    read = _part_bytes(launch, given["width"]) * (1 if given["is_relayed"] else ranks)
    return _streaming(launch, listing, read, written, _TRIPS_OF_A_WAIT)


def norm(op: ops.Norm, launch: Launch, listing: Listing, length: int) -> Demand:
    if not isinstance(op.update, ops.AllReduce):
        return elementwise(op, launch, listing, length)
    transfer, ranks = op.update.transfer, op.update.group.size
    parts = op.residual.numel() * FLOATS[transfer.dtype].itemsize
    read = parts * (1 if transfer.is_relayed else ranks) + size_of(op.residual) + size_of(op.weight)
    written = size_of(op.residual) + size_of(op.out)
    # As for any norm, the loops are charged for all that it moves.
    nbytes = read + written
    passes = streamed(listing, nbytes)
    return Demand(
        nbytes, passes, launch.groups, launch.kernel.subgroups, exposed_trips=_TRIPS_OF_A_WAIT
    )


def _values(launch: Launch, width: int) -> float:
    return launch.groups * width / launch.arguments["pieces"]


def _part_bytes(launch: Launch, width: int) -> float:
    return _values(launch, width) * FLOATS[dict(launch.kernel.constants)["Wire"]].itemsize


def _streaming(launch: Launch, listing: Listing, read: float, written: float, trips: int) -> Demand:
    passes, parts = streamed(listing, read), launch.kernel.subgroups
    return Demand(read + written, passes, launch.groups, parts, exposed_trips=trips)
