"""The layers that hold no state."""

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.operand import Operand, round_up
from xrun.kernels.packed import PANEL
from xrun.models.config import Config
from xrun.models.step import Step
from xrun.quant.loader import Loader, Matrix, Part


class RMSNorm:
    def __init__(self, config: Config, loader: Loader, name: str) -> None:
        self.width, self.epsilon = config.hidden, config.epsilon
        self.weight = loader.vector(f"{name}.weight", self.width, config.norm_offset)

    def __call__(
        self, step: Step, residual: Tensor, update: Tensor | None, out: Operand | None = None
    ) -> Operand:
        """Adds the last layer's update to the residual stream on the way."""
        out = out or step.workspace.operand("normed", len(residual), self.width)
        step.run(
            ops.Norm(
                residual=residual,
                update=update,
                weight=self.weight,
                out=out,
                width=self.width,
                epsilon=self.epsilon,
            )
        )
        return out


class Linear:
    """One or more linear modules with the same input."""

    def __init__(self, loader: Loader, *parts: Part) -> None:
        self.matrices = loader.stack(*parts)
        self.sizes = [part.rows for part in parts]

    def __call__(self, step: Step, x: Operand, buffer: str) -> Tensor:
        """The padded outputs side by side, in the workspace's buffer of that name."""
        return _project(step, self.matrices, x, buffer)

    def split(self, out: Tensor) -> list[Tensor]:
        """Each module's columns, without their padding."""
        padded = out.split_with_sizes([round_up(size) for size in self.sizes], 1)
        return [columns[:, :size] for columns, size in zip(padded, self.sizes, strict=True)]


class MLP:
    def __init__(self, config: Config, loader: Loader, name: str, *, bias: bool = False) -> None:
        hidden, self.width = config.hidden, config.size("intermediate_size")
        gate, up = (
            Part(f"{name}.{each}_proj", self.width, hidden, bias) for each in ("gate", "up")
        )
        self.gate_up = loader.interleave(gate, up)
        self.down = Linear(loader, Part(f"{name}.down_proj", hidden, self.width, bias))

    def __call__(self, step: Step, x: Operand) -> Tensor:
        inner = step.workspace.operand("inner", x.rows, self.width)
        if len(self.gate_up) == 1:
            _multiply(step, self.gate_up[0], x, inner, gated=True)
        else:
            gate, up = _project(step, self.gate_up, x, "projected").chunk(2, 1)
            step.run(ops.Activate(gate=gate, up=up, out=inner))
        return self.down(step, inner, "update")


def _project(step: Step, matrices: list[Matrix], x: Operand, buffer: str) -> Tensor:
    widths = [matrix.weight.panels * PANEL for matrix in matrices]
    out = step.workspace.take(buffer, x.rows, sum(widths))
    for matrix, columns in zip(matrices, out.split_with_sizes(widths, 1), strict=True):
        _multiply(step, matrix, x, Operand(columns))
    return out


def _multiply(step: Step, matrix: Matrix, x: Operand, out: Operand, gated: bool = False) -> None:
    if matrix.order is not None:
        reordered = step.workspace.operand("reordered", x.rows, matrix.weight.width)
        step.run(ops.Reorder(x=x.values, order=matrix.order, out=reordered))
        x = reordered
    step.run(ops.Matmul(weight=matrix.weight, bias=matrix.bias, x=x, out=out, gated=gated))
