"""Checks a case on tensors that each end at a closed page.

A CPU forgives a read past a tensor's end, where a GPU may lose the device. Guard bands cannot show
such a read if its value goes unused.
"""

import ctypes
import math
import mmap
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from xrun.kernels.layouts.operand import round_up
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.toolchain import find_compiler
from xrun.kernels.selfcheck.case_builder import CaseBuilder
from xrun.kernels.selfcheck.comparison import check

_RESERVED = 4 << 30  # of addresses, for all of a check's tensors
_GAP = 1 << 20  # closed bytes between two tensors
_ALIGNMENT = 4  # what a block load needs


@cache
def _library():
    source = Path(__file__).with_suffix(".cpp")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/fence.so"
        subprocess.run([*find_compiler(), "-shared", "-fPIC", source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.fence_watch.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
    library.fence_stop.restype = ctypes.c_size_t
    library.mprotect.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
    return library


class FencedMemory:
    """Closed addresses, of which only the pages that hold a tensor are opened."""

    def __init__(self):
        closed = mmap.mmap(-1, _RESERVED, flags=mmap.MAP_PRIVATE)
        self._bytes = torch.frombuffer(closed, dtype=torch.uint8)
        self._protect(self._bytes, 0)
        self._used = 0
        self._ends = {}

    def allocate(self, name, shape, dtype):
        """A tensor with all bits set, its open pages, and the slice of them that it takes."""
        size = math.prod(shape) * dtype.itemsize
        room = round_up(size + 1, mmap.PAGESIZE)
        first = self._used + _GAP
        self._used = first + room
        assert self._used + _GAP <= _RESERVED
        pages = self._bytes[first : self._used]
        self._protect(pages, mmap.PROT_READ | mmap.PROT_WRITE)
        start = room - round_up(size, _ALIGNMENT)
        self._ends[pages.data_ptr() + start + size] = f"{name} {list(shape)} of {dtype}"
        own = slice(start, start + size)
        return pages.fill_(255)[own].view(dtype).view(shape), pages, own

    def watch(self, run):
        """Which closed byte `run` touches first, or else its own result."""
        _library().fence_watch(self._bytes.data_ptr(), _RESERVED)
        try:
            result = run()
        finally:
            address = _library().fence_stop()
        if not address:
            return result
        end = min(self._ends, key=lambda end: abs(address - end))
        return f"touches byte {address - end:+} from the end of {self._ends[end]}"

    @staticmethod
    def _protect(pages, access):
        assert _library().mprotect(pages.data_ptr(), len(pages), access) == 0


class FencedBuilder(CaseBuilder):
    """What a tensor leaves of its open pages is its guard band."""

    def __init__(self, fenced, device, out_dtype):
        super().__init__(device, out_dtype)
        self._fenced = fenced

    def allocate(self, shape, dtype=torch.float32):
        tensor, pages, own = self._fenced.allocate("a tensor", shape, dtype)
        self.memory.append(pages)
        self.watch("a guard band", lambda: torch.cat([pages[: own.start], pages[own.stop :]]), 0)
        return tensor


class FencedWorkspace(Workspace):
    """Each size of a buffer has pages of its own, so that none has room to spare."""

    def __init__(self, fenced):
        super().__init__(CPU)
        self._fenced = fenced

    def take(self, name, *shape, dtype=torch.float32):
        key = f"{name} {shape} {dtype}"
        if key not in self.buffers:
            self.buffers[key], _, _ = self._fenced.allocate(name, shape, dtype)
        return self.buffers[key]


def check_fenced(case, config):
    """As `check`, but a touch of a closed page is a fault too."""
    fenced = FencedMemory()
    backend = SyclBackend(open_queue(CPU), config, FencedWorkspace(fenced))
    return fenced.watch(partial(check, case, backend, builder=partial(FencedBuilder, fenced)))
