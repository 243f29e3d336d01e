from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.builder import CaseBuilder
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
    # [spans, 4]: how many of its last rows are drafts; the place of its last row's sample; the next
    # token of a prompt that goes on, or -1; and the position below which the chain stays
    drafting: Tensor
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows, axes]
    samples: Tensor
    kept_spans: Tensor  # out: [spans, 4]
    next_tokens: Tensor  # out: [rows]
    last_rows: Tensor  # out: [spans], the last row that was kept
    chain_spans: Tensor  # out: [depth, spans, 4]
    chain_tokens: Tensor  # out: [spans], the first link's
    chain_positions: Tensor  # out: [depth, spans, axes]

    def twin(self) -> None:
        tokens, samples = self.tokens.tolist(), self.samples.tolist()
        for index, facts in enumerate(torch.cat([self.spans.table, self.drafting], 1).tolist()):
            slot, start, count, first, drafts, last_sample, following, limit = facts
            kept, sample = count - drafts, last_sample - drafts
            while kept < count and tokens[first + kept] == samples[sample]:
                kept, sample = kept + 1, sample + 1
            last = first + max(kept - 1, 0)
            token = 0 if not count else samples[sample] if following < 0 else following
            self.next_tokens[first:last] = self.tokens[first + 1 : last + 1]
            self.next_tokens[last : first + count] = self.chain_tokens[index] = token
            self.kept_spans[index] = torch.tensor([slot, start + 1, kept, first])
            self.last_rows[index] = last
            for link in range(len(self.chain_spans)):
                live = count > 0 and start + kept + link < limit
                self.chain_spans[link, index] = torch.tensor(
                    [slot, start + kept + link, live, index]
                )
                self.chain_positions[link, index] = self.positions[last] + link

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        depth, sequences, axes = self.chain_positions.shape
        sizes = {"depth": depth, "sequences": sequences, "axes": axes}
        arguments = vars(self) | {"spans": self.spans.table} | sizes
        yield Launch(config.one_part_kernel("accept"), sequences, arguments)

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        """Spans with drafts, and then a prompt that ends and one that goes on."""
        spans = build.spans([(7 * x, (4, 4, 1, 0, 3)[x % 5]) for x in range(40)] + [(5, 21)] * 2)
        count, rows, (_, starts, counts, firsts) = len(spans), spans.rows, spans.table.cpu().T
        drafts, following = (counts - 1).clamp(min=0), torch.full_like(counts, -1)
        drafts[-2:], following[-1] = 0, 9
        limits = starts + counts + build.integers(-2, 5, count).cpu()
        return cls(
            spans=spans,
            drafting=build.hold(torch.stack([drafts, firsts + drafts, following, limits], 1)),
            tokens=build.integers(5, 7, rows),
            positions=build.integers(0, 999, rows, 3),
            samples=build.integers(5, 7, rows),
            kept_spans=build.integer_output(count, 4),
            next_tokens=build.integer_output(rows),
            last_rows=build.integer_output(count),
            chain_spans=build.integer_output(3, count, 4),
            chain_tokens=build.integer_output(count),
            chain_positions=build.integer_output(3, count, 3),
        )
