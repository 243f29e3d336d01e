"""Which variant of an op serves: the first that applies, and that the device has not failed."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from xrun.kernels.config import Shape, cautious_shape
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Op, Variant, Work

Refused = Container[str]  # names of choices


class Choice(NamedTuple):
    op: Op
    variant: Variant
    shape: Shape

    @property
    def name(self) -> str:
        return f"{type(self.op).__name__.lower()} ({self.variant.name}, {self.shape.name})"

    def lower(self, workspace: Workspace) -> Work:
        return self.variant.lower(self.op, self.shape, workspace)


def choices(op: Op, shape: Shape, refused: Refused = ()) -> Iterator[Choice]:
    """After the last variant, all of them get another try in the cautious shape."""
    for each in (shape, cautious_shape(shape)):
        for variant in op.variants():
            if variant.applies(op, each):
                choice = Choice(op, variant, each)
                if not (refused and choice.name in refused):
                    yield choice


def choose(op: Op, shape: Shape, refused: Refused = ()) -> Choice:
    return next(choices(op, shape, refused))
