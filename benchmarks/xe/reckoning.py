"""A launch's time on a B70, reckoned from its sizes and its assembly. Nothing here is measured.

A launch takes the largest of its bytes over the bandwidth, its instructions over the ALUs' rate,
its products over the matrix units' rate, and its serial trips to memory times their latency. A gap
follows it. Bytes that a launch reads twice count once for the bandwidth, and twice for the trips.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from benchmarks.xe.assembly import Loop
from xrun.kernels.operand import Operand

BYTES_PER_S, CORES, ENGINES_PER_CORE, THREADS = 560e9, 32, 8, 2048
LOCAL_BYTES = 128 << 10  # of a core


class Case(NamedTuple):
    """The bandwidth and the FLOPS are owners' reports. Latencies and gaps are assumptions."""

    cycles: float  # for each instruction
    hertz: float
    latency_s: float
    gap_s: float
    flops: float  # in 16 bits; twice that in 8


CASES = {
    "good": Case(1, 2.8e9, 0.25e-6, 2e-6, 140e12),
    "poor": Case(1.5, 2.5e9, 0.45e-6, 4e-6, 125e12),
}


class Pass(NamedTuple):
    """A loop that streams through memory."""

    loop: Loop
    step: float  # bytes of the stream in one iteration
    total: float  # over all threads
    rows: int = 0  # that a matmul's loop serves
    fresh: float = 1  # the share of its loads that miss the core's own cache

    @property
    def per_64_bytes(self) -> float:
        return len(self.loop) * 64 / self.step

    @property
    def in_flight(self) -> float:
        return min(self.step, self.loop.in_flight)


@dataclass(frozen=True)
class Demand:
    nbytes: float
    passes: list[Pass] = field(default_factory=list)
    groups: float = 1  # that have work
    parts: int = 1
    flops: float = 0  # on the matrix units, as if in 16 bits
    local_bytes: int = 0  # of a work-group, which limit how many a core holds

    def limits(self, case: Case) -> dict[str, float]:
        """Seconds, by what would bound it."""
        resident = CORES * (LOCAL_BYTES // max(self.local_bytes, 1))
        threads = min(self.groups, resident) * self.parts
        engines = min(CORES * ENGINES_PER_CORE, self.groups * min(self.parts, ENGINES_PER_CORE))
        instructions = sum(each.total / 64 * each.per_64_bytes for each in self.passes)
        trips = sum(x.total * x.fresh / x.in_flight for x in self.passes) / min(threads, THREADS)
        return {
            "bytes": self.nbytes / BYTES_PER_S,
            "ALU": instructions * case.cycles / case.hertz / engines,
            "latency": max(trips, 1) * case.latency_s,
            "matrix": self.flops / case.flops,
        }

    def seconds(self, case: Case) -> float:
        return max(self.limits(case).values()) + case.gap_s


def size_of(value: object) -> int:
    if isinstance(value, Operand):
        return sum(map(size_of, vars(value).values()))
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0
