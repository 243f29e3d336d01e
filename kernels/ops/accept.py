"""Keeps drafts, and lays out a drafter's passes, with no trip to the host. All is int32."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from xrun.kernels.config import KernelConfig
from xrun.kernels.layouts.spans import Spans
from xrun.kernels.op import Argument, Cases, Launch, Op, Work
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.case_builder import CaseBuilder


@dataclass(frozen=True)
class Links:
    """Each sequence's newest token, from which the next is drafted."""

    spans: Tensor  # [spans, 4]: of one row, or of none at its limit
    tokens: Tensor  # [spans]
    positions: Tensor  # [spans, axes]
    progress: Tensor  # [spans, 2]: the drafts so far, and the position below which they stay

    @property
    def arguments(self) -> dict[str, Argument]:
        named: dict[str, Argument] = {f"link_{x}": tensor for x, tensor in vars(self).items()}
        return named | {"axes": self.positions.shape[1]}

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        """One is far from its limit, one just below it, and one at it."""
        links = cls(
            build.spans([(9, 1), (20, 1), (31, 1), (7, 0)]).table,
            build.integers(0, 99, 4),
            build.integers(0, 999, 4, 3),
            build.hold(torch.tensor([[0, 99], [2, 23], [3, 32], [1, 7]], dtype=torch.int32)),
        )
        for name, tensor in vars(links).items():
            build.watch(f"the links' {name}", tensor.clone, 0)
        return links


@dataclass(frozen=True, kw_only=True)
class Accept(Op):
    """Keeps the drafts that equal the samples, and sets the links at the tokens after them.

    A drafter reads each kept row with the token after it, and caches it at that token's position.
    """

    spans: Spans
    # [spans, 4]: how many of its last rows are drafts; the place of its last row's sample; the next
    # token of a prompt that goes on, or -1; and the position below which drafts stay
    drafting: Tensor
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows, axes], of the token after each
    samples: Tensor
    lazy: bool = False  # whether a span that is to have no drafts keeps no rows
    kept_spans: Tensor  # out: [spans, 4]
    next_tokens: Tensor  # out: [rows]
    last_rows: Tensor  # out: [spans], the last row that was kept
    links: Links  # out

    def reference(self) -> None:
        tokens, samples, links = self.tokens.tolist(), self.samples.tolist(), self.links
        for index, facts in enumerate(torch.cat([self.spans.table, self.drafting], 1).tolist()):
            slot, start, count, first, drafts, last_sample, following, limit = facts
            kept, sample = count - drafts, last_sample - drafts
            while kept < count and tokens[first + kept] == samples[sample]:
                kept, sample = kept + 1, sample + 1
            last = first + max(kept - 1, 0)
            token = 0 if not count else samples[sample] if following < 0 else following
            self.next_tokens[first:last] = self.tokens[first + 1 : last + 1]
            self.next_tokens[last : first + count] = links.tokens[index] = token
            read = kept if limit or not self.lazy else 0
            self.kept_spans[index] = torch.tensor([slot, start + 1, read, first])
            self.last_rows[index] = last
            live = count > 0 and start + kept < limit
            links.spans[index] = torch.tensor([slot, start + kept, live, index])
            links.positions[index] = self.positions[last]
            links.progress[index] = torch.tensor([0, limit])

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        own = {name: value for name, value in vars(self).items() if name != "links"}
        arguments = own | self.links.arguments
        arguments.update(spans=self.spans.table, lazy=int(self.lazy))
        yield Launch(config.one_part_kernel("accept"), len(self.spans), arguments)

    @classmethod
    def case(cls, build: CaseBuilder, lazy: bool = False) -> Self:
        """Spans with drafts, and then a prompt that ends and one that goes on."""
        spans = build.spans([(7 * x, (4, 17, 1, 0, 3)[x % 5]) for x in range(40)] + [(5, 21)] * 2)
        count, rows, (_, starts, counts, firsts) = len(spans), spans.rows, spans.table.cpu().T
        drafts, following = (counts - 1).clamp(min=0), torch.full_like(counts, -1)
        drafts[-2:], following[-1] = 0, 9
        limits = starts + counts + build.integers(-2, 5, count).cpu()
        limits[::3] = 0
        out = partial(build.integer_output, count)
        return cls(
            spans=spans,
            drafting=build.hold(torch.stack([drafts, firsts + drafts, following, limits], 1)),
            tokens=build.integers(5, 7, rows),
            positions=build.integers(0, 999, rows, 3),
            samples=build.integers(5, 7, rows),
            lazy=lazy,
            kept_spans=out(4),
            next_tokens=build.integer_output(rows),
            last_rows=out(),
            links=Links(out(4), out(), out(3), out(2)),
        )

    @classmethod
    def all_cases(cls) -> Cases:
        return (partial(cls.case, lazy=lazy) for lazy in (False, True))


@dataclass(frozen=True, kw_only=True)
class Advance(Op):
    """Notes each link's sample as a draft, and moves the link on to it. So one recorded pass
    serves for every depth."""

    samples: Tensor  # [spans]
    links: Links
    drafts: Tensor  # out: [spans, the most drafts]

    def reference(self) -> None:
        links = self.links
        for index, (done, limit) in enumerate(links.progress.tolist()):
            span = links.spans[index]
            if span[2] and done < self.drafts.shape[1]:
                self.drafts[index, done] = links.tokens[index] = self.samples[index]
                span[1] += 1
                span[2] = span[1] < limit
                links.positions[index] += 1
                links.progress[index, 0] += 1

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        own: dict[str, Argument] = {"samples": self.samples, "drafts": self.drafts}
        own["most"] = self.drafts.shape[1]
        yield Launch(
            config.one_part_kernel("advance"), len(self.drafts), own | self.links.arguments
        )

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        samples, drafts = build.integers(0, 99, 4), build.integer_output(4, 3)
        return cls(samples=samples, links=Links.case(build), drafts=drafts)


@dataclass(frozen=True, kw_only=True)
class MaskBlock(Op):
    """Lays out a block for each link: its token, then masks, as far as its limit allows."""

    links: Links
    mask_token: int
    spans: Spans  # out
    tokens: Tensor  # out: [spans × block]
    positions: Tensor  # out: [spans × block, axes]
    sampled_spans: Tensor  # out: each a row shorter, for the rows from the second on

    def reference(self) -> None:
        links, block = self.links, len(self.tokens) // len(self.spans)
        for index, (slot, start, live, _) in enumerate(links.spans.tolist()):
            count, first = live * min(block, int(links.progress[index, 1]) - start), index * block
            self.spans.table[index] = torch.tensor([slot, start, count, first])
            self.sampled_spans[index] = torch.tensor([slot, start, max(count - 1, 0), first])
            for row in range(block):
                self.spans.owners[first + row] = index
                self.tokens[first + row] = self.mask_token if row else links.tokens[index]
                self.positions[first + row] = links.positions[index] + row

    def lower(self, config: KernelConfig, workspace: Workspace) -> Work:
        names = ("mask_token", "tokens", "positions", "sampled_spans")
        own = {x: getattr(self, x) for x in names} | {"block": len(self.tokens) // len(self.spans)}
        arguments = own | self.spans.arguments | self.links.arguments
        yield Launch(config.one_part_kernel("mask_block"), len(self.spans), arguments)

    @classmethod
    def case(cls, build: CaseBuilder) -> Self:
        out, rows = build.integer_output, 4 * 17
        return cls(
            links=Links.case(build),
            mask_token=123,
            spans=Spans(out(4, 4), out(rows)),
            tokens=out(rows),
            positions=out(rows, 3),
            sampled_spans=out(4, 4),
        )
