"""The work-group sizes, register tiles and thresholds that suit a class of device."""

import re
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from xrun.kernels.runtime.kernel import Constant, Kernel, Simd

MANY_ROWS = 64
# The keys of these two fields in `--json` output.
JSON_KEYS = {"simd": "dialect", "subgroups": "parts"}
# 32 sub-groups are 512 work-items, the limit on integrated GPUs and with many registers.
MOST_SUBGROUPS = 32

# Every eager launch asks for its kernel. Sharing the objects parses each source only once.
_shared = cache(Kernel)


@dataclass(frozen=True, kw_only=True)
class KernelConfig:
    name: str
    simd: Simd
    subgroups: int = 1  # sub-groups in a work-group; a matmul splits K between them
    rows: int  # input rows that a matmul holds in registers
    tiles: int  # runs of sixteen outputs that a matmul holds in registers for each row
    queries: int  # queries that attention holds in registers
    groups: int  # work-groups that it takes to keep the device busy
    prefetch_pages: int = 1  # 4 KB pages of weights that a CPU prefetches side by side
    as_graph: bool = False  # Off on the CPU device, which leaks 2 KB for each launch it replays.
    torch_rows: int = 0  # prefill rows from which matmuls go to torch; 0 never calls torch
    dpas_rows: int = 0  # rows from which matmuls use the matrix units; 0 never uses them
    emulates_dpas: bool = False  # lets a device without matrix units test the DPAS kernels
    strict: bool = False  # for tests: reverses the sub-groups, and checks their block loads

    @property
    def is_for_gpu(self) -> bool:
        return self.simd == "subgroup"

    def to_json(self) -> dict[str, Any]:
        return {JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def kernel(self, file: str, subgroups: int | None = None, /, **constants: Constant) -> Kernel:
        """The kernel of sycl/FILE.cpp. `subgroups` overrides the config's work-group size."""
        simd = "strict" if self.strict else self.simd
        return _shared(file, simd, subgroups or self.subgroups, tuple(constants.items()))

    def narrow_kernel(self, file: str, /, **constants: Constant) -> Kernel:
        """A kernel whose work-groups are a single sub-group."""
        return self.kernel(file, 1, **constants)

    def wide_kernel(self, file: str, /, **constants: Constant) -> Kernel:
        """A kernel with large work-groups, for a launch that has few of them."""
        subgroups = min(4 * self.subgroups, MOST_SUBGROUPS) if self.is_for_gpu else 1
        return self.kernel(file, subgroups, **constants)


VNNI = KernelConfig(name="cpu-vnni", simd="vnni", rows=8, tiles=2, queries=8, groups=16)
AVX2 = KernelConfig(name="cpu-avx2", simd="avx2", rows=4, tiles=1, queries=4, groups=16)
PLAIN_CPU = KernelConfig(name="cpu", simd="vector", rows=2, tiles=1, queries=4, groups=16)
# The last resort for an op that a GPU computes wrongly: few registers, no split-K, no oneDNN.
CAUTIOUS_XE = KernelConfig(
    name="xe-cautious", simd="subgroup", rows=4, tiles=1, queries=2, groups=256
)
XE = KernelConfig(
    name="xe",
    simd="subgroup",
    subgroups=8,
    rows=6,
    tiles=2,
    queries=24,
    groups=256,
    as_graph=True,
    torch_rows=MANY_ROWS,
)
# Battlemage and later. Older matrix units are eight lanes wide, so older GPUs keep to dp4a.
XE2 = replace(XE, name="xe2", queries=48, torch_rows=256, dpas_rows=3)
EMULATED_XE2 = replace(XE2, name="xe2-emulated", emulates_dpas=True)


def cpu_configs() -> list[KernelConfig]:
    """The configs that this machine's CPU can run, fastest first."""
    try:
        flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
    except OSError:
        flags = set()
    needs = {VNNI: {"avx512_vnni", "avx512bw"}, AVX2: {"avx2"}}
    # Prefetching eight pages at once is a fifth faster than one on Ice Lake, and slower on Zen 5.
    pages = 8 if "GenuineIntel" in flags else 1
    fast = (replace(x, prefetch_pages=pages) for x, wanted in needs.items() if wanted <= flags)
    return [*fast, PLAIN_CPU]


def config_for(device: torch.device, dpas: bool = False) -> KernelConfig:
    if device.type == "cpu":
        return cpu_configs()[0]
    return XE2 if dpas else XE
