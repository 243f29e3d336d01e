"""The multi-token prediction head, which drafts the token after next."""

from typing import Protocol

from torch import Tensor

from xrun.kernels.layouts.operand import BLOCK, Operand
from xrun.models.config import Config
from xrun.models.layers.basic import Linear, RMSNorm
from xrun.models.layers.block import Block, Layer, Sublayers
from xrun.models.layers.rope import Angles
from xrun.models.step import Step
from xrun.quant.loader import Loader
from xrun.quant.part import LinearSpec

LAYER = "mtp.layers.0"
# The head's KV entry for row i depends on token i + 1, and is cached at position i + 1. A prefix's
# entries then depend on that prefix alone, which prefix caching needs. Position 0 stays empty.
FIRST_POSITION = 1


class MtpNetwork(Protocol):
    width: int  # the width of the MTP head's hidden state

    @property
    def layer(self) -> Layer: ...

    def source(self, step: Step, hidden: Tensor) -> Tensor:
        """The target model's activations that the MTP head reads, given its final hidden state."""

    def __call__(
        self, step: Step, embedded: Tensor, hidden: Tensor, angles: Angles, out: Operand | None
    ) -> Operand:
        """The MTP head's next hidden state, from each row's state and next token's embedding."""

    def output(self, step: Step, state: Operand) -> Operand:
        """The input of the output head, given the MTP head's state."""


class MtpHead:
    def __init__(self, config: Config, loader: Loader, parts: Sublayers) -> None:
        self.width = config.hidden
        if self.width % BLOCK:
            raise config.unsupported(f"an MTP head of width {self.width}")
        self.pre_fc_norm_embedding = RMSNorm(config, loader, "mtp.pre_fc_norm_embedding")
        self.pre_fc_norm_hidden = RMSNorm(config, loader, "mtp.pre_fc_norm_hidden")
        self.fc = Linear(loader, LinearSpec("mtp.fc", self.width, 2 * self.width))
        self.layer = Block(config, loader, LAYER, parts)
        self.norm = RMSNorm(config, loader, "mtp.norm")

    def source(self, step: Step, hidden: Tensor) -> Tensor:
        return hidden

    def output(self, step: Step, state: Operand) -> Operand:
        return state

    def __call__(
        self, step: Step, embedded: Tensor, hidden: Tensor, angles: Angles, out: Operand | None
    ) -> Operand:
        joined = step.workspace.operand("inner", step.rows, 2 * self.width)
        self.pre_fc_norm_embedding(step, embedded, None, joined.columns(0, self.width))
        self.pre_fc_norm_hidden(step, hidden, None, joined.columns(self.width, self.width))
        residual = self.fc(step, joined, "residual")
        return self.norm(step, residual, self.layer(step, residual, None, angles), out)
