"""One of transformers' tensors, as a selection from a stored one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from xrun.checkpoint.safetensors_file import TensorInfo

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class View:
    """Nothing is as large as a row count until it is read, since a header may claim any."""

    source: str
    info: TensorInfo
    steps: tuple[Step, ...] = ()
    copies: bool = False  # whether a step is more than a view of the file
    scale: "View | None" = None  # a factor for the matrix, or one for each of a stack

    def read(self, read_stored: Callable[[str], Tensor]) -> Tensor:
        """Blocks come without their `scale`, which the loader applies as it takes them apart."""
        tensor = read_stored(self.source)
        for step in self.steps:
            tensor = step(tensor)
        if self.scale and not self.info.blocks:
            return tensor * self.scale.read(read_stored)
        return tensor

    def scaled(self, scale: "View") -> Self:
        return replace(self if self.info.blocks else self.floats(), scale=scale.floats())

    def then(self, step: Step, shape: tuple[int, ...] | None = None, copies: bool = True) -> Self:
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
        """The rows lie in equal groups. Gives the first run after `skip` of each, then the next."""

        def gather(tensor: Tensor) -> Tensor:
            runs = tensor.unflatten(0, (groups, -1))[:, skip : skip + sum(widths)].split(widths, 1)
            return torch.cat([run.flatten(0, 1) for run in runs])

        return self.then(gather, (groups * sum(widths), *self.info.shape[1:]))

    def swapped(self, outer: int, first: int, second: int, skip: int = 0) -> Self:
        """The rows after `skip` lie as [outer, first, second, any]. Swaps the middle two."""

        def swap(tensor: Tensor) -> Tensor:
            order = torch.arange(skip, len(tensor)).view(outer, first, second, -1).transpose(1, 2)
            return tensor[torch.cat([torch.arange(skip), order.flatten()])]

        return self.then(swap)

    def swapped_columns(self, first: int, second: int) -> Self:
        """Columns share their blocks' scales, so the loader moves those of a quantized matrix."""
        if self.info.blocks:
            order = tuple(x * second + y for y in range(second) for x in range(first))
            return replace(self, info=replace(self.info, column_order=order))
        return self.then(lambda x: x.unflatten(1, (first, second, -1)).transpose(1, 2).flatten(1))

    def floats(self) -> Self:
        kind, shape = self.info.blocks, self.info.shape

        def widen(tensor: Tensor) -> Tensor:
            import gguf

            if not kind:
                return tensor.float()
            return torch.from_numpy(
                gguf.dequantize(tensor.numpy(), gguf.GGMLQuantizationType[kind])
            )

        info = TensorInfo(torch.float32, shape, 4 * math.prod(shape))
        return replace(self.then(widen), info=info)
