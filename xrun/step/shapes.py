"""The shapes of steps: few enough to record each, and so close that padding costs little."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

_WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # rows for each sequence, among which adapting chooses
_FEW = 4  # rows of a sequence
_FREE_ROWS = 64  # Beyond these, no device checks a row for much less than it decodes one.


class StepShape(NamedTuple):
    """All that a step's ops depend on. The rest is in its buffers."""

    decoding: int  # spans, which come first. Each of their rows is sampled.
    rows: int  # theirs
    chunks: tuple[
        tuple[int, int], ...
    ] = ()  # of prompts: start and count. The last row is sampled.
    logprobs: bool = False
    scoring: bool = False  # It gives the logits of every row, and samples none.
    logprob_rows: int = 0  # rows of prompts whose next tokens get log-probabilities
    widest: int = 0  # a bound on the rows of a span that decodes, if less than the most
    # The target's step, or a part of drafting, which is recorded apart so that depth can vary.
    stage: Literal["check", "catch up", "observe", "first", "link"] = "check"
    narrow: bool = False  # whether drafts come from the start of the vocabulary alone
    # Replaying a graph that is still running blocks the host, so links alternate between two.
    second_copy: bool = False


@dataclass(frozen=True)
class StepSizes:
    slots: int
    drafts: int = 0  # the most that a sequence checks in a step
    adaptive: bool = False

    @property
    def rows(self) -> int:
        """The most of a step that decodes."""
        every = self.slots * (self.drafts + 1)
        return min(every, max(_FREE_ROWS, _FEW * self.slots)) if self.adaptive else every

    @property
    def sampled(self) -> int:
        """The most rows of a step that get logits. Each prompt beside those that decode has one."""
        return min(self.rows + self.slots - 1, self.slots * (self.drafts + 1))

    def bucket(self, sequences: int) -> int:
        step = 1 if sequences <= 8 else 1 << (sequences - 1).bit_length() - 3
        return min(-(-sequences // step) * step, self.slots)

    def widths(self, bucket: int) -> list[int]:
        """The rows that a step may have for each sequence, on average."""
        most = min(self.drafts + 1, self.rows // bucket)
        return [*(x for x in (_WIDTHS if self.adaptive else range(1, most)) if x < most), most]

    def padded(self, sequences: int, rows: int) -> tuple[int, int]:
        """The bucket and the width of the first recorded step that holds these.

        Drafts may have been shared out for a larger bucket, before some were preempted.
        """
        return next(
            (bucket, width)
            for bucket in map(self.bucket, range(sequences, self.slots + 1))
            for width in self.widths(bucket)
            if bucket * width >= rows and width > (rows > sequences)
        )

    def widest(self, longest: int) -> int:
        """The bound on a span's rows that attention's kernel is cut to, as in StepShape."""
        return _FEW if self.adaptive and 1 < longest <= _FEW <= self.drafts else 0
