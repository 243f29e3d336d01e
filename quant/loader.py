"""Hands layers their weights.

A layer gets its tensors at once, empty, and `fill` reads into them later. So the plan builds the
very same model on the meta device, and learns every format, size and fault from the headers alone.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from xrun.cache import fingerprint
from xrun.checkpoint import Checkpoint
from xrun.kernels.backend import Backend
from xrun.kernels.memory import Arena
from xrun.kernels.operand import divide_up, round_up
from xrun.kernels.packed import PANEL, Format, PackedWeight
from xrun.kernels.source import source_version
from xrun.progress import Progress
from xrun.quant.columns import Columns
from xrun.quant.detect import UNUSED_SCALES, WEIGHT_SUFFIXES, open_stored, refuse_other_methods
from xrun.quant.packing import STRETCHES, Packing
from xrun.quant.policy import Policy, Role
from xrun.quant.saved import SavedWeights
from xrun.quant.settings import Settings
from xrun.quant.stored import Tensors


@dataclass(frozen=True)
class Part:
    """A linear module of the checkpoint, in the shape that the config implies."""

    name: str
    rows: int
    columns: int
    bias: bool = False
    role: Role = "layer"

    @property
    def panels(self) -> int:
        return divide_up(self.rows, PANEL)


@dataclass(frozen=True)
class Matrix:
    """What one matmul needs."""

    weight: PackedWeight
    bias: Tensor | None
    order: Tensor | None  # the input's column for each of the weight's, if they differ


@dataclass(frozen=True)
class _Opened:
    part: Part
    columns: Columns
    format: Format

    @property
    def layout(self) -> object:
        """Modules of equal layout can share a matmul."""
        return self.format, self.columns.stored.group, self.columns.rearranged and self.part.name


class Loader:
    def __init__(self, checkpoint: Checkpoint, policy: Policy, device: torch.device) -> None:
        self.tensors = Tensors(checkpoint)
        self.settings = Settings(self.tensors)
        refuse_other_methods(self.tensors, self.settings)
        self.policy = policy
        self.arena = Arena(device)
        self.formats: dict[str, Format] = {}
        self.packings: set[str] = set()  # the disk formats that were met
        self._packing: list[Packing] = []
        self._quantized: list[tuple[Sequence[Part], PackedWeight]] = []
        self._copying: list[tuple[Callable[[], Tensor], Tensor]] = []

    def has(self, module: str) -> bool:
        return any(f"{module}.{suffix}" in self.tensors for suffix in WEIGHT_SUFFIXES)

    def is_quantized(self, part: Part) -> bool:
        """On disk."""
        return bool(self._open(part).columns.stored.group)

    def stack(self, *parts: Part) -> list[Matrix]:
        """One above the other, each padded to whole panels. Neighbours of a layout become one."""
        groups = groupby(map(self._open, parts), lambda each: each.layout)
        return [self._stack(list(members)) for _, members in groups]

    def interleave(self, gate: Part, up: Part) -> list[Matrix]:
        """One matrix of alternating panels, so that a work-group sees both halves of a gated
        output. Two, if their layouts differ."""
        pair = [self._open(gate), self._open(up)]
        if pair[0].layout != pair[1].layout:
            return [self._stack([each]) for each in pair]
        return [self._matrix(pair, [slice(0, None, 2), slice(1, None, 2)])]

    def vector(self, name: str, size: int, offset: float = 0) -> Tensor:
        """float32, padded to whole blocks."""
        self.tensors.claim(name, (size,))
        return self.computed(
            (round_up(size),), torch.float32, lambda: self._read_padded(name) + offset
        )

    def computed(
        self, shape: tuple[int, ...], dtype: torch.dtype, make: Callable[[], Tensor]
    ) -> Tensor:
        tensor = self.arena(shape, dtype)
        self._copying.append((make, tensor))
        return tensor

    def ignore(self, pattern: str) -> None:
        """Account for tensors that the model has no use for."""
        self.tensors.skip(*filter(re.compile(pattern).fullmatch, self.tensors.unclaimed))

    def refuse_leftovers(self) -> None:
        self.ignore(UNUSED_SCALES)
        if left := list(self.tensors.unclaimed):
            more = f" and {len(left) - 1} more" if left[1:] else ""
            raise self.tensors.fault(
                f"has tensors that its config does not explain: {left[0]}{more}",
                "Running without them could give wrong text. Use a standard release of the model.",
            )

    def fill(self, backend: Backend, progress: Progress) -> None:
        for make, tensor in self._copying:
            tensor.copy_(make().reshape(tensor.shape))
        saved = self._saved() if self._quantized else None
        restored = saved is not None and saved.restore(progress)
        jobs = [job for job in self._packing if not (restored and job.quantizes)]
        label = "Quantizing weights" if self.policy.at_load and not restored else "Loading weights"
        with progress(label, sum(job.out.nbytes for job in jobs), "B") as advance:
            for job in jobs:
                job.run(backend, advance)
        if saved and not restored:
            saved.save()
        self._copying.clear()  # Its closures would keep the weights alive after the model.

    def _saved(self) -> SavedWeights:
        checkpoint, policy = self.tensors.checkpoint, self.policy
        contents = [(parts, weight.format) for parts, weight in self._quantized]
        return SavedWeights(
            fingerprint(checkpoint.identity, contents, STRETCHES, source_version("quantize")),
            [tensor for _, weight in self._quantized for tensor in weight.tensors],
            checkpoint.name,
            f"{policy.at_load} group {policy.group_size}" if policy.at_load else "int4 draft head",
        )

    def _open(self, part: Part) -> _Opened:
        packing, stored = open_stored(
            self.tensors, self.settings, part.name, part.rows, part.columns
        )
        self.packings.add(packing)
        columns = Columns(stored, part.columns)
        label = f"{part.name} (draft copy)" if part.role == "draft" else part.name
        format = self.formats[label] = self.policy.format_for(columns, part.role)
        return _Opened(part, columns, format)

    def _stack(self, group: Sequence[_Opened]) -> Matrix:
        edges = accumulate((each.part.panels for each in group), initial=0)
        return self._matrix(group, [slice(*pair) for pair in pairwise(edges)])

    def _matrix(self, group: Sequence[_Opened], places: Sequence[slice]) -> Matrix:
        panels = sum(each.part.panels for each in group)
        columns = group[0].columns
        weight = PackedWeight.empty(group[0].format, panels * PANEL, columns.width, self.arena)
        biases = []
        for each, place in zip(group, places, strict=True):
            self._packing.append(Packing(each.columns, each.part.rows, weight[place]))
            # GPTQ's packers give every module a bias, which is then zero.
            name = f"{each.part.name}.bias"
            if each.part.bias or (each.columns.stored.group and name in self.tensors):
                self.tensors.claim(name, (each.part.rows,))
                biases.append((name, place))
        if self._packing[-1].quantizes:
            self._quantized.append(([each.part for each in group], weight))

        def read_biases() -> Tensor:
            joined = torch.zeros(panels, PANEL, dtype=torch.float32)
            for name, place in biases:
                joined[place] = self._read_padded(name).view(-1, PANEL)
            return joined

        return Matrix(
            weight,
            self.computed((panels * PANEL,), torch.float32, read_biases) if biases else None,
            self.computed((weight.width,), torch.int32, columns.order)
            if columns.rearranged
            else None,
        )

    def _read_padded(self, name: str) -> Tensor:
        vector = self.tensors.read(name).float()
        return F.pad(vector, (0, round_up(len(vector)) - len(vector)))
