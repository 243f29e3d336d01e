"""How kernels are cut to fit a class of device."""

import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.runtime.kernel import LANES, Constant, Dialect, Kernel

MANY_ROWS = 64
_MOST_PARTS = 32  # 512 work-items, the limit of integrated GPUs and of kernels with many registers

# Every launch of an unrecorded step asks for its kernel, which parses its source only once.
_shared = cache(Kernel)


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    name: str
    dialect: Dialect
    parts: int = 1  # sub-groups in a work-group, which split a matmul's inner sum
    rows: int  # rows that a matmul holds in registers
    tiles: int  # runs of sixteen outputs that it holds for each
    queries: int  # queries that attention holds in registers
    groups: int  # work-groups that keep the device busy
    prefetch_pages: int = 1  # pages of weights that a CPU asks for side by side
    as_graph: bool = False  # The CPU device loses 2 KB on each launch of each replay of a graph.
    torch_rows: int = 0  # a prompt's rows from which torch multiplies; 0 never calls torch
    dpas_rows: int = 0  # the rows from which the matrix units do; 0 never uses them
    emulates_dpas: bool = False  # so that a device without them can check all the code around them
    strict: bool = False  # for tests: reverses the sub-groups, and checks their block loads

    def kernel(self, file: str, /, **constants: Constant) -> Kernel:
        return self._kernel(file, self.parts, constants)

    def one_part_kernel(self, file: str, /, **constants: Constant) -> Kernel:
        return self._kernel(file, 1, constants)

    def wide_kernel(self, file: str, /, **constants: Constant) -> Kernel:
        """For work that comes in few work-groups."""
        parts = min(4 * self.parts, _MOST_PARTS) if self.dialect == "subgroup" else 1
        return self._kernel(file, parts, constants)

    def attention_kernel(self, queries: int, head_size: int, /, **constants: Constant) -> Kernel:
        """With the fewest teams of parts that let the sums stay in registers, if any do."""
        vectors = divide_up(head_size, LANES)
        most_teams = _MOST_PARTS // self.parts if self.parts > 1 else 0
        for teams in (x for x in (1, 2, 4) if x <= most_teams):
            sums = queries * divide_up(vectors, teams * self.parts)
            scores = divide_up(queries, teams)
            if sums <= self.queries and scores <= self.queries // 2:
                # The registers hold about 2.5 floats a lane for each of `self.queries`.
                keys = 2 * LANES  # a run of keys as it is loaded, and again as floats
                crowded = sums + scores + keys > 2.5 * self.queries
                constants |= {"kTeams": teams, "kResident": True, "kCrowded": crowded}
                return replace(self, parts=teams * self.parts).kernel("attention", **constants)
        return self.kernel("attention", **constants, kTeams=1, kResident=False, kCrowded=False)

    def _kernel(self, file: str, parts: int, constants: dict[str, Constant]) -> Kernel:
        dialect = "strict" if self.strict else self.dialect
        return _shared(file, dialect, parts, tuple(constants.items()))


VNNI = KernelConfig(name="cpu-vnni", dialect="vnni", rows=8, tiles=2, queries=8, groups=16)
AVX2 = KernelConfig(name="cpu-avx2", dialect="avx2", rows=4, tiles=1, queries=4, groups=16)
PLAIN_CPU = KernelConfig(name="cpu", dialect="vector", rows=2, tiles=1, queries=4, groups=16)
XE = KernelConfig(
    name="xe",
    dialect="subgroup",
    parts=8,
    rows=6,
    tiles=2,
    queries=24,
    groups=256,
    as_graph=True,
    torch_rows=MANY_ROWS,
)
# Battlemage and later. Older matrix units are eight lanes wide, so those GPUs keep to dp4a.
XE2 = replace(XE, name="xe2", queries=48, torch_rows=256, dpas_rows=3)
EMULATED_XE2 = replace(XE2, name="xe2-emulated", emulates_dpas=True)
# What is left for an op that computes wrongly: few registers, no shared sums, no oneDNN.
CAUTIOUS_XE = KernelConfig(
    name="xe-cautious", dialect="subgroup", parts=1, rows=4, tiles=1, queries=2, groups=256
)


def cpu_configs() -> list[KernelConfig]:
    """The shapes that this machine's CPU can run, fastest first."""
    try:
        flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
    except OSError:
        flags = set()
    needs = {VNNI: {"avx512_vnni", "avx512bw"}, AVX2: {"avx2"}}
    # Against one page at a time, eight are a fifth faster on Ice Lake, and slower on Zen 5.
    pages = 8 if "GenuineIntel" in flags else 1
    fast = (replace(x, prefetch_pages=pages) for x, wanted in needs.items() if wanted <= flags)
    return [*fast, PLAIN_CPU]


def config_for(device: torch.device, dpas: bool = False) -> KernelConfig:
    if device.type == "cpu":
        return cpu_configs()[0]
    return XE2 if dpas else XE


def cautious_config(config: KernelConfig) -> KernelConfig:
    return CAUTIOUS_XE if config.dialect == "subgroup" else PLAIN_CPU
