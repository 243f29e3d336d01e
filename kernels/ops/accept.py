from dataclasses import dataclass

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Launch, Op, Work
from xrun.kernels.spans import Spans


@dataclass(frozen=True, kw_only=True)
class Accept(Op):
    """Keeps the drafts that equal the samples, and lays out the draft head's passes.

    The head reads each kept row with the token after it, and caches it at that token's position.
    Each link of the chain then reads one token, and drafts the next. All tensors are int32.
    """

    spans: Spans
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows, axes]
    samples: Tensor  # [rows]; for a prompt, only the one after its last row
    following: Tensor | None  # For a prompt, all is kept. [1]: its next token, or -1 at its end.
    limits: Tensor  # [sequences]: the chain stays below this position
    kept_spans: Tensor  # out: [sequences, 3]
    next_tokens: Tensor  # out: [rows]
    last_rows: Tensor  # out: [sequences], the last row that was kept
    chain_spans: Tensor  # out: [depth, sequences, 3]
    chain_tokens: Tensor  # out: [sequences], the first link's
    chain_positions: Tensor  # out: [depth, sequences, axes]

    def twin(self) -> None:
        width, tokens, samples = self.spans.rows, self.tokens.tolist(), self.samples.tolist()
        for sequence, (slot, start, count) in enumerate(self.spans.table.tolist()):
            first = last = sequence * width
            if self.following is None:
                while last + 1 < first + count and tokens[last + 1] == samples[last]:
                    last += 1
                token = samples[last] if count else 0
            else:
                last += count - 1
                token = samples[0] if self.following < 0 else int(self.following)
            kept = last - first + 1
            self.next_tokens[first:last] = self.tokens[first + 1 : last + 1]
            self.next_tokens[last : first + width] = self.chain_tokens[sequence] = token
            self.kept_spans[sequence] = torch.tensor([slot, start + 1, kept if count else 0])
            self.last_rows[sequence] = last
            for link, position in enumerate(
                range(start + kept, start + kept + len(self.chain_spans))
            ):
                live = count > 0 and position < int(self.limits[sequence])
                self.chain_spans[link, sequence] = torch.tensor([slot, position, live])
                self.chain_positions[link, sequence] = self.positions[last] + link

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        depth, sequences, axes = self.chain_positions.shape
        sizes = {"depth": depth, "sequences": sequences, "axes": axes}
        arguments = vars(self) | self.spans.arguments | sizes
        yield Launch(config.one_part_kernel("accept"), sequences, arguments)
