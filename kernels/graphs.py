"""Which launches of a recorded step become a graph, and what that takes of the device's memory."""

from collections.abc import Iterable, Iterator, Sequence

from xrun.kernels.op import HostCall, Launch

FEWEST_LAUNCHES = 1
_BYTES_A_GRAPH = 4 << 20


def split_at_host_calls(work: Iterable[Launch | HostCall]) -> Iterator[list[Launch] | HostCall]:
    """The host calls, and the segments of launches between them."""
    segment: list[Launch] = []
    for item in work:
        if isinstance(item, Launch):
            segment.append(item)
            continue
        if segment:
            yield segment
        yield item
        segment = []
    if segment:
        yield segment


def is_worth_a_graph(segment: Sequence[Launch]) -> bool:
    return len(segment) >= FEWEST_LAUNCHES


def graph_bytes(work: Iterable[Launch | HostCall]) -> int:
    segments = (part for part in split_at_host_calls(work) if isinstance(part, list))
    return sum(_BYTES_A_GRAPH for segment in segments if is_worth_a_graph(segment))
