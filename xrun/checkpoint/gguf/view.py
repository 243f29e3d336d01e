"""Lazy slices and permutations of a tensor in a GGUF file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from xrun.checkpoint.gguf.header import dequantize
from xrun.checkpoint.safetensors_file import TensorInfo

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class View:
    """A view allocates nothing until it is read, since a damaged header may claim any size."""

    source: str
    info: TensorInfo
    steps: tuple[Transform, ...] = ()
    copies: bool = False  # whether any step copies the data out of the file's mapping
    scale: "View | None" = None  # a factor for the matrix, or one for each of a stack

    def read(self, read_stored: Callable[[str], Tensor]) -> Tensor:
        """Quantized blocks are returned unscaled, and the loader applies `scale` to them."""
        tensor = read_stored(self.source)
        for step in self.steps:
            tensor = step(tensor)
        if self.scale and not self.info.blocks:
            return tensor * self.scale.read(read_stored)
        return tensor

    def scaled(self, scale: "View") -> Self:
        return replace(self if self.info.blocks else self.floats(), scale=scale.floats())

    def then(
        self, step: Transform, shape: tuple[int, ...] | None = None, copies: bool = True
    ) -> Self:
        shape = shape or self.info.shape
        nbytes = self.info.nbytes * math.prod(shape) // math.prod(self.info.shape)
        info = replace(self.info, shape=shape, nbytes=nbytes)
        return replace(self, info=info, steps=(*self.steps, step), copies=self.copies or copies)

    def item(self, index: int) -> Self:
        view = self.then(lambda stack: stack[index], self.info.shape[1:], copies=False)
        return replace(view, scale=self.scale and self.scale.rows(index, 1))

    def rows(self, start: int, count: int) -> Self:
        shape = (count, *self.info.shape[1:])
        return self.then(lambda tensor: tensor[start : start + count], shape, copies=False)

    def gathered(self, groups: int, *widths: int, skip: int = 0) -> Self:
        """Split the rows into equal groups, and each group after `skip` into runs of `widths`.

        The result has every group's first run, then every group's second run, and so on.
        """

        def gather(tensor: Tensor) -> Tensor:
            runs = tensor.unflatten(0, (groups, -1))[:, skip : skip + sum(widths)].split(widths, 1)
            return torch.cat([run.flatten(0, 1) for run in runs])

        return self.then(gather, (groups * sum(widths), *self.info.shape[1:]))

    def swapped(self, outer: int, first: int, second: int, skip: int = 0) -> Self:
        """View the rows after `skip` as [outer, first, second, -1], and swap the middle axes."""

        def swap(tensor: Tensor) -> Tensor:
            order = torch.arange(skip, len(tensor)).view(outer, first, second, -1).transpose(1, 2)
            return tensor[torch.cat([torch.arange(skip), order.flatten()])]

        return self.then(swap)

    def swapped_columns(self, first: int, second: int) -> Self:
        """Quantized blocks cannot be cut, so the loader permutes them after unpacking."""
        if self.info.blocks:
            order = tuple(x * second + y for y in range(second) for x in range(first))
            return replace(self, info=replace(self.info, column_order=order))
        return self.then(lambda x: x.unflatten(1, (first, second, -1)).transpose(1, 2).flatten(1))

    def floats(self) -> Self:
        kind, shape = self.info.blocks, self.info.shape

        def widen(tensor: Tensor) -> Tensor:
            return torch.from_numpy(dequantize(kind, tensor.numpy())) if kind else tensor.float()

        info = TensorInfo(torch.float32, shape, 4 * math.prod(shape))
        return replace(self.then(widen), info=info)
