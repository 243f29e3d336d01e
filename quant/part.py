"""LinearSpec, with which a layer requests a weight from the loader, and the Matrix that it gets."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from xrun.kernels.layouts.operand import divide_up
from xrun.kernels.layouts.packed import PANEL, PackedWeight
from xrun.quant.policy import Role


@dataclass(frozen=True)
class LinearSpec:
    """A linear module of the checkpoint, in the shape that the config implies."""

    name: str  # For experts, * stands for the expert's index.
    rows: int
    columns: int
    bias: bool = False
    role: Role = "layer"
    sensitive: bool = False  # whether mixed-precision int4 gives this module 5 bits and not 4
    # The rows and columns that this rank holds. None means all.
    own_rows: tuple[range, ...] | None = None
    own_columns: range | None = None
    experts: int = 0
    own_experts: range = range(1)
    # Whether the weight is offloaded. Kept out of the repr, which keys the quantized weight cache.
    on_host: bool = field(default=False, repr=False)

    @property
    def row_ranges(self) -> tuple[range, ...]:
        return self.own_rows or (range(self.rows),)

    @property
    def height(self) -> int:
        return sum(map(len, self.row_ranges))

    @property
    def panels(self) -> int:
        return divide_up(self.height, PANEL)

    @property
    def modules(self) -> list[str]:
        """The module's name, or the names of all its experts, including other ranks'."""
        return [self.name.replace("*", str(number)) for number in range(self.experts or 1)]


@dataclass(frozen=True)
class Matrix:
    """The weight, bias and column order of one matmul. Experts are stacked along the rows."""

    weight: PackedWeight
    height: int  # the padded number of output rows; for stacked experts, that of one expert
    bias: Tensor | None
    # [experts, width]: for a permuted weight, the input column that each of its columns multiplies
    order: Tensor | None
    is_head: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.weight.tensors, *(x for x in (self.bias, self.order) if x is not None)]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Matrix":
        weight = self.weight.map(change)
        bias, order = (None if each is None else change(each) for each in (self.bias, self.order))
        return Matrix(weight, self.height, bias, order, self.is_head)
