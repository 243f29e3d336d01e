"""What a step is to do, as plain data. Every rank gets the same."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xrun.sampling import Sampling


class Start(NamedTuple):
    """A sequence takes a slot."""

    slot: int
    tokens: Sequence[int]
    prompt_length: int
    sampling: Sampling
    seed: int
    logit_bias: Mapping[int, float]
    stop_ids: frozenset[int]
    min_tokens: int


class Assign(NamedTuple):
    slot: int
    first: int  # the index of the first of these pages in the slot's table
    pages: Sequence[int]
    windowed: bool = False  # whether they are the window layers'


class CopyPage(NamedTuple):
    source: int
    target: int
    windowed: bool = False


class SpillPages(NamedTuple):
    """Copies pages to places in host memory, in order."""

    pages: Sequence[int]
    places: Sequence[int]
    windowed: bool = False


class RestorePages(NamedTuple):
    pages: Sequence[int]
    places: Sequence[int]
    windowed: bool = False


class Snapshot(NamedTuple):
    """Copies a slot's recurrent state at this length, or brings it back."""

    slot: int
    length: int
    number: int  # Those past the device's last are in host memory.
    restore: bool


class CopySnapshot(NamedTuple):
    source: int
    target: int


class RecordSteps(NamedTuple):
    """Records every size of decode step, which is otherwise done on first use."""


Command = (
    Start | Assign | CopyPage | SpillPages | RestorePages | Snapshot | CopySnapshot | RecordSteps
)


class Span(NamedTuple):
    """Tokens to append to a slot at position `start`."""

    request_id: int
    slot: int
    start: int
    tokens: Sequence[int]
    limit: int = 0  # if a network is to draft after it, the length up to which
    unread: Sequence[int] = ()  # by the draft model, up to and with the first of `tokens`
    logprobs: int | None = None
    masks: Sequence[Any] = ()  # for the rows that are sampled, as a Constraint gives them
    quoting: Sequence[bool] = ()  # for those rows: whether each goes on a quote, and so is greedy
    offset: int = 0  # from an index to its rotary position, after images
    following: int = -1  # the next token of a prompt that goes on
    positions: Any = None  # in place of the offset: int32 [tokens + 1, axes]
    images: Sequence[tuple[int, int, int]] = ()  # the first row, the rows and the key of each
    logprob_rows: range = range(0)  # of its tokens: those whose next ones get log-probabilities
    prompt_logprobs: int = 0  # how many of the likeliest tokens go with each of those


class Batch(NamedTuple):
    commands: list[Command]  # for the caches, in order, before the step
    decoding: Sequence[Span] = ()  # a newest token and its drafts
    chunks: Sequence[Span] = ()  # of prompts
    scoring: bool = False  # whether to give the logits after each row, and sample nothing
    profile: bool = False  # whether to time it kernel by kernel, which spoils its sequences
    depth: int = 0  # how many tokens a network drafts after the step
    narrow: bool = True  # whether it may leave out the end of the vocabulary

    def unread_chunks(self, budget: int) -> Iterator[list[Span]]:
        """What the draft model has to read first, as steps of up to this many rows."""
        chunks, room = list[Span](), budget
        for span in self.decoding:
            tokens = span.unread
            while tokens:
                start = span.start + 1 - len(tokens)
                chunks.append(Span(span.request_id, span.slot, start, tokens[:room]))
                tokens, room = tokens[room:], room - len(chunks[-1].tokens)
                if not room:
                    yield chunks
                    chunks, room = [], budget
        if chunks:
            yield chunks


class Timing(NamedTuple):
    """Seconds that a batch took, apart from recording."""

    check: float = 0.0  # the target's step
    catch_up: float = 0.0  # a draft model's reading
    draft: float = 0.0
