"""The scheduler's output for one step, as plain data. Every rank gets the same batch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xrun.engine.request import Request
from xrun.models.cache_config import CacheGroup


class Start(NamedTuple):
    """Sets up a slot's sampler for a sequence that was just admitted."""

    slot: int
    tokens: Sequence[int]
    seed: int
    request: Request  # without its constraint and images, which stay on rank 0


class Assign(NamedTuple):
    """Writes pages into a slot's page table, from index `first` on."""

    group: CacheGroup
    slot: int
    first: int
    pages: Sequence[int]


class CopyPage(NamedTuple):
    group: CacheGroup
    source: int
    target: int


class Swap(NamedTuple):
    """Copies blocks to or from host memory, in order."""

    group: CacheGroup
    blocks: Sequence[int]
    host_blocks: Sequence[int]
    to_host: bool


class CopyState(NamedTuple):
    """Saves a slot's recurrent state at this length to a snapshot, or restores it from one."""

    slot: int
    length: int
    snapshot: int
    restore: bool
    on_host: bool = False


class RecordSteps(NamedTuple):
    """Records the usual decode steps now, and not on first use."""


CacheCommand = Assign | CopyPage | Swap | CopyState
Command = Start | RecordSteps | CacheCommand


class SampledRows(NamedTuple):
    """What a span's sampled rows need beyond the slot's settings."""

    logprobs: int | None  # how many top tokens to report
    masks: Sequence[Any]  # by row, from a `Constraint`
    greedy: Sequence[bool]  # by row: whether it continues a quote from the prompt


class ChunkImages(NamedTuple):
    positions: Any  # rotary, as int32 [tokens + 1, axes]
    places: Sequence[tuple[int, int, int]]  # each image's first row in the span, rows and key


class Span(NamedTuple):
    """Tokens to append to a slot's sequence at index `start`."""

    request_id: int
    slot: int
    start: int
    tokens: Sequence[int]
    sampled: SampledRows | None = None
    rope_offset: int = 0  # added to a token's index to get its rotary position, after images
    # The fields below are only for prefill.
    next_token: int = -1  # the prompt's token after this chunk; -1 in the last chunk
    images: ChunkImages | None = None
    # The rows that get prompt log-probabilities, and how many top tokens.
    prompt_logprobs: tuple[range, int] | None = None


class DraftOrder(NamedTuple):
    """The work that the draft network does before and after a step."""

    depth: int = 0  # tokens to draft
    limits: Mapping[int, int] = {}  # the slots that get drafts, with each one's greatest length
    narrow: bool = True  # whether to draft from the first `draft_vocab_size` tokens only
    backlog: Sequence[Span] = ()  # tokens that a draft model has to prefill first

    def backlog_steps(self, budget: int) -> Iterator[list[Span]]:
        """The backlog, cut into steps of up to `budget` rows."""
        chunks, room = list[Span](), budget
        for span in self.backlog:
            while span.tokens:
                tokens, rest = span.tokens[:room], span.tokens[room:]
                chunks.append(span._replace(tokens=tokens))
                span = span._replace(start=span.start + len(tokens), tokens=rest)
                room -= len(tokens)
                if not room:
                    yield chunks
                    chunks, room = [], budget
        if chunks:
            yield chunks


class Batch(NamedTuple):
    commands: list[Command]  # run in order, before the step
    decoding: Sequence[Span] = ()  # each has a sequence's last token, and its drafts
    chunks: Sequence[Span] = ()  # prefill
    drafting: DraftOrder = DraftOrder()
    logits_only: bool = False  # Return every row's logits, and sample nothing.
    profile: bool = False  # Time each kernel. This repeats kernels, and so corrupts the sequences.

    @property
    def spans(self) -> tuple[Span, ...]:
        return (*self.decoding, *self.chunks)


class Timing(NamedTuple):
    """The seconds that a batch's stages took, not counting their recording."""

    target: float = 0.0
    backlog: float = 0.0
    draft: float = 0.0
