"""Chooses an op's implementation: the fastest that applies and has not failed on this device."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from xrun.kernels.config import CAUTIOUS_XE, PLAIN_CPU, KernelConfig
from xrun.kernels.op import Op, Variant, Work
from xrun.kernels.runtime.memory import Workspace

Refused = Container[str]  # the `Choice.name` of each op variant that failed its self-check


class Choice(NamedTuple):
    op: Op
    variant: Variant
    config: KernelConfig

    @property
    def name(self) -> str:
        return f"{type(self.op).__name__.lower()} ({self.variant.name}, {self.config.name})"

    def lower(self, workspace: Workspace) -> Work:
        return self.variant.lower(self.op, self.config, workspace)


def choices(op: Op, config: KernelConfig, refused: Refused = ()) -> Iterator[Choice]:
    """Yield the op's variants that have not failed: under `config`, then the fallback config."""
    for each in (config, CAUTIOUS_XE if config.is_for_gpu else PLAIN_CPU):
        for variant in op.variants(each):
            choice = Choice(op, variant, each)
            if not (refused and choice.name in refused):
                yield choice


def choose(op: Op, config: KernelConfig, refused: Refused = ()) -> Choice:
    return next(choices(op, config, refused))
