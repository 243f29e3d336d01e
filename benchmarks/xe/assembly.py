"""Builds SPIR-V for a GPU with ocloc, and reads the loops of its assembly."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from xrun.io.cache import KERNELS, cache_folder, fingerprint, read, store

Key = TypeVar("Key")

_LINE = re.compile(r"(?:\([^)]*\)\s*)?([a-z][\w.]*)\s*(?:\((\d+)\|M\d+\))?(.*)")
_DATA = re.compile(r"\.d(\d+)(?:u32)?(?:x(\d+))?")
_NOTES = "\n// notes\n"


class BuildError(Exception):
    pass


class Instruction(NamedTuple):
    name: str
    lanes: int
    operands: str

    @property
    def loaded(self) -> int:
        """The bytes that the instruction loads from global memory."""
        if not self.name.startswith("load.ugm") or self.operands.split()[0].startswith("null"):
            return 0
        return self.size

    @property
    def size(self) -> int:
        """The bytes of a load or a store."""
        bits, count = _DATA.search(self.name).groups()
        return self.lanes * int(bits) // 8 * int(count or 1)

    @property
    def products(self) -> int:
        """The multiply-adds that the instruction does."""
        if self.name.startswith("dpas"):
            result, _, weights, *_ = (x.partition(":")[0] for x in self.operands.split())
            if result == weights:  # On Alchemist, the compiler starts a run with such a dummy.
                return 0
            depth, rows = map(int, self.name.partition(".")[2].split("x"))
            return rows * self.lanes * depth * (4 if re.search(r":u?b\b", self.operands) else 2)
        if self.name == "dp4a":
            return 4 * self.lanes
        return self.lanes if self.name == "mad" and re.search(r":h?f\b", self.operands) else 0


@dataclass(frozen=True)
class Loop:
    code: tuple[Instruction, ...]
    start: int = 0  # the index of the loop's first instruction in its listing

    def __len__(self) -> int:
        return len(self.code)

    @cached_property
    def unit(self) -> str:
        """The instruction with which the loop multiplies: dpas, dp4a or mad."""
        names = {each.name.partition(".")[0] for each in self.code}
        return next((name for name in ("dpas", "dp4a") if name in names), "mad")

    @cached_property
    def products(self) -> int:
        return sum(each.products for each in self.code if each.name.startswith(self.unit))

    @cached_property
    def loaded(self) -> int:
        return sum(each.loaded for each in self.code)

    @cached_property
    def load_sizes(self) -> list[int]:
        """The bytes of each of the loop's loads from global and from local memory."""
        return [each.size for each in self.code if each.name.startswith(("load.ugm", "load.slm"))]

    @cached_property
    def local_gathers(self) -> int:
        """The loop's loads from local memory in which each lane has its own address."""
        return sum(each.name.startswith("load.slm") and each.lanes > 1 for each in self.code)

    @cached_property
    def store_sizes(self) -> list[int]:
        """The bytes of each of the loop's stores to global memory."""
        return [each.size for each in self.code if each.name.startswith("store.ugm")]

    @property
    def load_width(self) -> int:
        """The load size that accounts for the most bytes in the loop."""
        widths = Counter[int]()
        for each in self.code:
            widths[each.loaded] += each.loaded
        return widths.most_common(1)[0][0]

    @cached_property
    def in_flight(self) -> int:
        """The most bytes that are on their way at once. A load holds a token until it is used."""
        pending, most = dict[str, int](), 0
        for each in self.code:
            for token in re.findall(r"(\$\d+)\.dst", each.operands):
                pending.pop(token, None)
            if each.name == "sync.allwr":
                for token in re.findall(r"\$\d+", each.operands) or list(pending):
                    pending.pop(token, None)
            if each.loaded:
                pending[re.findall(r"\$\d+", each.operands)[-1]] = each.loaded
                most = max(most, sum(pending.values()))
        return most


@dataclass(frozen=True)
class Listing:
    text: str
    notes: str  # the binary's .ze_info

    @cached_property
    def parsed(self) -> tuple[list[Instruction], list[range]]:
        code, labels, loops = list[Instruction](), dict[str, int](), dict[int, int]()
        for line in self.text.splitlines():
            line = line.partition("//")[0].strip()
            if line.endswith(":"):
                labels[line[:-1]] = len(code)
            elif found := _LINE.fullmatch(line):
                code.append(Instruction(found[1], int(found[2] or 1), found[3].strip()))
                if found[1].partition(".")[0] in ("jmpi", "goto", "while"):
                    behind = [labels[word] for word in found[3].split() if word in labels]
                    if behind:
                        loops[behind[0]] = len(code)
        return code, [range(*each) for each in loops.items()]

    @cached_property
    def whole(self) -> Loop:
        return Loop(tuple(self.parsed[0]))

    @cached_property
    def all_loops(self) -> list[Loop]:
        return list(map(self._loop, self.parsed[1]))

    @cached_property
    def loops(self) -> list[Loop]:
        """The innermost loops that read global memory, in order."""
        spans = self.parsed[1]
        inner = (x for x in spans if not any(y != x and y.start in x and y[-1] in x for y in spans))
        return [loop for loop in map(self._loop, inner) if loop.loaded]

    def around(self, *loops: Loop) -> Loop:
        """The smallest other loop that holds all of these, or else the whole kernel."""
        longest = max(map(len, loops))
        spans = (x for x in self.parsed[1] if len(x) > longest and all(y.start in x for y in loops))
        return self._loop(min(spans, key=len, default=range(len(self.whole))))

    def _loop(self, span: range) -> Loop:
        return Loop(tuple(self.parsed[0][span.start : span.stop]), span.start)

    def note(self, name: str) -> int:
        return max(map(int, re.findall(rf"\b{name}: +(\d+)", self.notes)), default=0)

    @property
    def faults(self) -> list[str]:
        found = {
            "spills registers": self.note("spill_size") or "spill_fill_space" in self.notes,
            "keeps an array outside registers": "per_thread_memory_buffers" in self.notes,
            "calls a function": any(each.name.startswith("call") for each in self.whole.code),
            "uses fp64": any(":df" in each.operands for each in self.whole.code),
            "takes over 64 KB of local memory": self.note("slm_size") > 65536,
        }
        return [fault for fault, is_there in found.items() if is_there]


@cache
def ocloc() -> tuple[str, str]:
    """The path of ocloc, and its version."""
    program = shutil.which(os.environ.get("OCLOC", "ocloc"))
    if not program:
        raise BuildError("There is no ocloc. Set OCLOC, or run this through make, which gets one.")
    program = str(Path(program).absolute())
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "query", "OCL_DRIVER_VERSION"]
        return program, subprocess.check_output(command, cwd=folder, text=True).strip()


@cache
def build(image: bytes, device: str) -> Listing:
    program, version = ocloc()
    path = cache_folder() / KERNELS / f"listing-{fingerprint(image, device, version)}"
    if (listing := read(path)) is None:
        store(path, listing := _run(program, image, device).encode())
    return Listing(*listing.decode().split(_NOTES))


def build_all(images: Mapping[Key, bytes], device: str) -> dict[Key, Listing]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(images, pool.map(lambda x: build(x, device), images.values()), strict=True))


def _run(program: str, image: bytes, device: str) -> str:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.spv").write_bytes(image)
        result = subprocess.run(
            [program, "compile", "-spirv_input", "-file", "kernel.spv", "-device", device],
            cwd=folder,
            env=os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": name},
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
        found = [_largest(folder.glob(pattern)) for pattern in ("*.asm", "*.zeinfo")]
        if result.returncode or not all(found):
            log = (result.stdout + result.stderr).strip()
            raise BuildError(f"ocloc {ocloc()[1]} cannot build for {device}: {log[-500:]}")
        return _NOTES.join(found)


def _largest(paths: Iterable[Path]) -> str:
    return max((path.read_text() for path in paths), key=len, default="")
