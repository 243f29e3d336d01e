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

from xrun.checkpoint import Checkpoint
from xrun.kernels.backend import Backend
from xrun.kernels.memory import Arena
from xrun.kernels.operand import divide_up, round_up
from xrun.kernels.packed import PANEL, Format, PackedWeight
from xrun.progress import Progress
from xrun.quant.dense import open_dense
from xrun.quant.packing import pack
from xrun.quant.policy import Policy, Role
from xrun.quant.stored import Stored, Tensors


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


@dataclass(frozen=True)
class _Opened:
    part: Part
    stored: Stored
    format: Format


class Loader:
    def __init__(self, checkpoint: Checkpoint, policy: Policy, device: torch.device) -> None:
        self.tensors = Tensors(checkpoint)
        self.policy = policy
        self.arena = Arena(device)
        self.formats: dict[str, Format] = {}
        self._packing: list[tuple[Stored, PackedWeight]] = []
        self._copying: list[tuple[Callable[[], Tensor], Tensor]] = []

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self.tensors

    def stack(self, *parts: Part) -> list[Matrix]:
        """One above the other, each padded to whole panels. Neighbours of a format become one."""
        matrices = []
        for _, members in groupby(map(self._open, parts), lambda each: each.format):
            group = list(members)
            edges = accumulate((each.part.panels for each in group), initial=0)
            places = [slice(*pair) for pair in pairwise(edges)]
            matrices.append(self._matrix(group, places))
        return matrices

    def interleave(self, gate: Part, up: Part) -> Matrix:
        """Alternating panels, so that one work-group sees both halves of a gated output."""
        places = [slice(0, None, 2), slice(1, None, 2)]
        return self._matrix([self._open(gate), self._open(up)], places)

    def vector(self, name: str, size: int) -> Tensor:
        """float32, padded with zeros to whole blocks."""
        self.tensors.claim(name, (size,))
        return self.computed((round_up(size),), torch.float32, lambda: self._read_padded(name))

    def computed(
        self, shape: tuple[int, ...], dtype: torch.dtype, make: Callable[[], Tensor]
    ) -> Tensor:
        tensor = self.arena(shape, dtype)
        self._copying.append((make, tensor))
        return tensor

    def ignore(self, pattern: str) -> None:
        """Account for tensors that the model has no use for."""
        unclaimed = self.tensors.unclaimed
        for name in list(filter(re.compile(pattern).fullmatch, unclaimed)):
            del unclaimed[name]

    def refuse_leftovers(self) -> None:
        if left := list(self.tensors.unclaimed):
            more = f" and {len(left) - 1} more" if left[1:] else ""
            raise self.tensors.fault(
                f"has tensors that its config does not explain: {left[0]}{more}",
                "Running without them could give wrong text. Use a standard release of the model.",
            )

    def fill(self, backend: Backend, progress: Progress) -> None:
        for make, tensor in self._copying:
            tensor.copy_(make().view(tensor.shape))
        label = "Quantizing weights" if self.policy.quantization else "Loading weights"
        with progress(label, sum(out.nbytes for _, out in self._packing), "B") as advance:
            for stored, out in self._packing:
                pack(stored, out, backend, advance)

    def _open(self, part: Part) -> _Opened:
        stored = open_dense(self.tensors, part.name, (part.rows, part.columns))
        format = self.policy.format_for(stored.format, part.columns, part.role)
        self.formats[part.name] = format
        return _Opened(part, stored, format)

    def _matrix(self, group: Sequence[_Opened], places: Sequence[slice]) -> Matrix:
        panels = sum(each.part.panels for each in group)
        first = group[0]
        weight = PackedWeight.empty(first.format, panels * PANEL, first.part.columns, self.arena)
        biases = []
        for each, place in zip(group, places, strict=True):
            self._packing.append((each.stored, weight[place]))
            if each.part.bias:
                self.tensors.claim(name := f"{each.part.name}.bias", (each.part.rows,))
                biases.append((name, place))

        def read_biases() -> Tensor:
            joined = torch.zeros(panels, PANEL)
            for name, place in biases:
                joined[place] = self._read_padded(name).view(-1, PANEL)
            return joined

        bias = self.computed((panels * PANEL,), torch.float32, read_biases) if biases else None
        return Matrix(weight, bias)

    def _read_padded(self, name: str) -> Tensor:
        vector = self.tensors.read(name).float()
        return F.pad(vector, (0, round_up(len(vector)) - len(vector)))
