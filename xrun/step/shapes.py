"""The limits of a step, and the padded shapes for which decode steps are recorded."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

LOGITS_ROWS = 32  # Prompt rows get their logits this many at a time, to bound the memory.
_ADAPTIVE_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # rows per sequence
_SHORT_SPAN = 4  # rows
_MEMORY_BOUND_ROWS = 64  # Past this, verifying a draft costs about as much as decoding a token.

# The target model's pass, or a drafter's. Each is recorded alone, so that the depth can vary.
Stage = Literal["target", "catch up", "observe", "first draft", "next draft"]


class StepShape(NamedTuple):
    """Everything that decides which ops a step issues. All else is data in its buffers."""

    decoding: int  # the number of decode spans, which come first
    rows: int  # the total rows of the decode spans, all of which are sampled
    chunks: tuple[tuple[int, int], ...] = ()  # prefill spans, as (start, rows)
    logprobs: bool = False
    logits_only: bool = False  # Return every row's logits, and sample nothing.
    logprob_rows: int = 0  # prefill rows that get prompt log-probabilities
    widest: int = 0  # a bound on the rows of one decode span; 0 for the most that drafts allow
    stage: Stage = "target"
    narrow: bool = False  # Draft from the first `draft_vocab_size` tokens only.
    second_copy: bool = False  # a second recording of the same stage


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The scheduler's limits, which also size the step's buffers."""

    slots: int  # max_num_seqs
    context: int  # max_model_len
    chunk: int  # max_num_batched_tokens: prefill rows in a step, beside the decode rows
    drafts: int = 0  # the most that one sequence verifies in a step
    adaptive: bool = False  # whether the number of drafts is chosen at each step
    lookahead: int = 0  # positions past a span at which a drafter writes KV entries
    mtp: bool = False  # The MTP head's KV entry for a position also depends on the next token.

    @property
    def rows(self) -> int:
        """The most decode rows in a step."""
        rows = self.slots * (self.drafts + 1)
        if self.adaptive:
            return min(rows, max(_MEMORY_BOUND_ROWS, _SHORT_SPAN * self.slots))
        return rows

    @property
    def sampled(self) -> int:
        """The most rows that are sampled in a step: the decode rows, and one for each prefill."""
        return min(self.rows + self.slots - 1, self.slots * (self.drafts + 1))

    def bucket(self, sequences: int) -> int:
        """The padded batch size: exact up to 8, and then four sizes for each doubling."""
        step = 1 if sequences <= 8 else 1 << ((sequences - 1).bit_length() - 3)
        return min(-(-sequences // step) * step, self.slots)

    def widths(self, bucket: int) -> list[int]:
        """The mean rows per sequence that a recorded step of this batch size may have."""
        most = min(self.drafts + 1, self.rows // bucket)
        candidates = _ADAPTIVE_WIDTHS if self.adaptive else range(1, most)
        return [width for width in candidates if width < most] + [most]

    def padded(self, sequences: int, rows: int) -> tuple[int, int]:
        """The smallest bucket and width that hold a decode step.

        After a preemption, the drafts that were allotted may fit only a larger bucket.
        """
        least_width = 2 if rows > sequences else 1
        return next(
            (bucket, width)
            for bucket in map(self.bucket, range(sequences, self.slots + 1))
            for width in self.widths(bucket)
            if bucket * width >= rows and width >= least_width
        )

    def widest(self, longest: int) -> int:
        """`StepShape.widest`. Attention has a cheaper kernel for steps with only short spans."""
        return _SHORT_SPAN if self.adaptive and 1 < longest <= _SHORT_SPAN <= self.drafts else 0
