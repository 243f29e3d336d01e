"""Which variant of an op serves: the first that applies, and that the device has not failed."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from xrun.kernels.config import KernelConfig, cautious_config
from xrun.kernels.op import Case, Op, Variant, Work
from xrun.kernels.runtime.memory import Workspace

Refused = Container[str]  # names of choices


class Choice(NamedTuple):
    op: Op
    variant: Variant
    config: KernelConfig

    @property
    def name(self) -> str:
        return f"{type(self.op).__name__.lower()} ({self.variant.name}, {self.config.name})"

    def lower(self, workspace: Workspace) -> Work:
        return self.variant.lower(self.op, self.config, workspace)

    def cases(self) -> list[Case]:
        return list(self.variant.cases(self.op, self.config))


def choices(op: Op, config: KernelConfig, refused: Refused = ()) -> Iterator[Choice]:
    """After the last variant, all of them get another try in the cautious shape."""
    for each in (config, cautious_config(config)):
        for variant in op.variants():
            if variant.applies(op, each):
                choice = Choice(op, variant, each)
                if not (refused and choice.name in refused):
                    yield choice


def choose(op: Op, config: KernelConfig, refused: Refused = ()) -> Choice:
    return next(choices(op, config, refused))
