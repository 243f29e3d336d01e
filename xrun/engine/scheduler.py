"""Decides what each step does. It is plain Python over integers, and knows of no device."""

import operator
from collections import OrderedDict, abc
from dataclasses import dataclass
from itertools import islice
from math import inf

from xrun.engine.batch import Assign, Batch, Command, CopyPage, Snapshot, Span, Start
from xrun.engine.pages import PageAllocator
from xrun.engine.prefixes import Match, PrefixCache
from xrun.engine.request import Finish, Update, failure
from xrun.engine.sequence import Sequence
from xrun.sampling import NOT_FINITE

_WORTH_SHARING = 32  # tokens that a request must stand to gain, for a wait or for a snapshot


@dataclass(frozen=True, kw_only=True)
class Limits:
    slots: int
    pages: int
    page_size: int
    chunk: int  # the budget of prompt tokens in a step, beside those that decode
    scored_rows: int  # the same for a request that is scored
    drafts: int = 0
    mtp: bool = False
    prefix_caching: bool = True
    snapshots: int = 0  # of recurrent state, if the model has any


class Scheduler:
    """Running sequences decode, and the budget goes to prompts in the order of their arrival,
    except that short ones pass a long one that is being read.

    Pages are taken as a sequence grows. When they run out, cached prefixes go first, and then the
    sequence admitted last waits to read its tokens again. So the first always advances.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.allocator = PageAllocator(limits.pages)
        self.prefixes = PrefixCache(self.allocator, limits.page_size, limits.snapshots, limits.mtp)
        self.waiting = OrderedDict[int, Sequence]()
        self.running: dict[int, Sequence] = {}  # in the order of admission
        self.updates: list[Update] = []  # for the caller to take
        self._free_slots = list(reversed(range(limits.slots)))
        self._cancelled: set[int] = set()
        self._commands: list[Command] = []
        self._ahead = limits.drafts * limits.mtp  # positions that the MTP head writes past a span

    @property
    def pending(self) -> int:
        return len(self.waiting) + len(self.running) - len(self._cancelled)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence

    def cancel(self, request_id: int) -> None:
        """A running one may be on the device, so it keeps its place until the next batch."""
        self.waiting.pop(request_id, None)
        if request_id in self.running:
            self._cancelled.add(request_id)

    def next_batch(self) -> Batch | None:
        for request_id in list(self._cancelled):
            self._release(self.running[request_id], keep=True)
        decoding, chunks, budget = list[Span](), list[Span](), self.limits.chunk
        for sequence in list(self.running.values()):
            if not sequence.reading and (span := self._decode(sequence)):
                decoding.append(span)
        reading = [sequence for sequence in self.running.values() if sequence.reading]
        unread, scoring = reading.copy(), False
        if unread:  # Short prompts may have half the budget, rather than wait for a long one.
            most = budget // 2
            while short := self._admit(reading, most):
                unread.insert(0, short)
                most -= len(short.tokens) - short.length
        while budget and (reader := unread.pop(0) if unread else self._admit(reading)):
            if span := self._read(reader, budget):
                chunks.append(span)
                budget, scoring = budget - len(span.tokens), reader.request.scoring
        if not (decoding or chunks):
            return None
        commands, self._commands = self._commands, []
        return Batch(commands, decoding, chunks, scoring)

    def take_back(self, batch: Batch) -> None:
        """For a batch that will not run. The next one has its commands."""
        self._commands[:0] = batch.commands

    def commit(
        self,
        batch: Batch,
        samples: abc.Sequence[abc.Sequence[int]],
        drafts: abc.Sequence[abc.Sequence[int]],
        seconds: float = 0.0,
    ) -> None:
        """Take each span's samples, and what the MTP head drafted after them."""
        for span, own, proposed in zip(
            (*batch.decoding, *batch.chunks), samples, drafts, strict=True
        ):
            sequence = self.running[span.request_id]
            try:
                update = self._commit(sequence, span, own, proposed, seconds)
            except Exception as error:
                self._fail(sequence, error)
                continue
            if span.request_id not in self._cancelled:
                self.updates.append(update)
            if update.finish:
                self._release(sequence, keep=update.finish != "error")

    def _commit(
        self,
        sequence: Sequence,
        span: Span,
        samples: abc.Sequence[int],
        proposed: abc.Sequence[int],
        seconds: float,
    ) -> Update:
        prefilled = cached = 0
        was_reading, drafts = sequence.reading, sequence.drafts
        if was_reading:
            sequence.length = span.start + len(span.tokens)
            prompt = len(sequence.request.prompt)
            cached = max(min(sequence.resumed_at, prompt) - sequence.reported, 0)
            prefilled = max(min(sequence.length, prompt) - sequence.reported - cached, 0)
            sequence.reported += cached + prefilled
        tokens: tuple[int, ...] = ()
        finish: Finish | None = None
        if sequence.request.scoring:
            finish = None if span.following >= 0 else "length"
        elif span.following < 0 or samples[0] == NOT_FINITE:
            tokens, finish = sequence.extend(samples)
            if sequence.drafter and not finish:
                proposed = sequence.drafter.draft(sequence.tokens, self.limits.drafts)
            if self.limits.drafts:
                sequence.propose(proposed)
        if was_reading and not finish:
            paused = sequence.length in sequence.pauses
            if paused or not sequence.reading:
                self._remember(sequence, snapshot=paused)
        accepted = sum(map(operator.eq, tokens, drafts)) if drafts else 0
        return Update(
            sequence.id, tokens, prefilled, cached, len(drafts), accepted, seconds, finish
        )

    def _decode(self, sequence: Sequence) -> Span | None:
        request, length = sequence.request, sequence.length
        if (masks := self._masks(sequence) if request.constraint else ()) is None:
            return None
        tokens = sequence.tokens[-1:] + sequence.drafts
        if length + len(tokens) + self._ahead > len(sequence.pages) * self.limits.page_size:
            missing = self._pages_for(sequence, length + len(tokens))
            while missing > self.allocator.available:
                if self._requeue() is sequence:
                    return None
            self._grow(sequence, missing)
        offset = sequence.images.offset if sequence.images else 0
        return Span(
            sequence.id,
            sequence.slot,
            length,
            tokens,
            sequence.limit,
            request.logprobs,
            masks,
            offset,
        )

    def _read(self, sequence: Sequence, budget: int) -> Span | None:
        start, tokens, request = sequence.length, sequence.tokens, sequence.request
        if request.scoring:
            budget = min(budget, self.limits.scored_rows)
        end = min(start + budget, len(tokens), *(at for at in sequence.pauses if at > start))
        span = Span(sequence.id, sequence.slot, start, tokens[start:end])
        if images := sequence.images:  # The MTP head reads one token further.
            places = images.places(start, end + self.limits.mtp)
            span = span._replace(positions=images.positions(start, end + 1), images=places)
        if request.prompt_logprobs is not None:  # A requeued one has reported some.
            rows = range(
                max(sequence.reported - start, 0), min(end, len(request.prompt) - 1) - start
            )
            span = span._replace(explained=rows, prompt_logprobs=request.prompt_logprobs)
        if end < len(tokens):
            return span._replace(following=tokens[end])
        if (masks := self._masks(sequence)) is None:
            return None
        return span._replace(limit=sequence.limit, logprobs=request.logprobs, masks=masks)

    def _admit(self, reading: list[Sequence], most: float = inf) -> Sequence | None:
        """Give a slot, and pages for all its tokens, to the next that has up to `most` to read."""
        for sequence in islice(self.waiting.values(), len(self._free_slots)):
            found, waits = Match(), False
            if self._caches(sequence) and sequence.request.prompt_logprobs is None:
                found = self.prefixes.match(key := sequence.key())
                reach = found.length + _WORTH_SHARING + self.limits.mtp
                waits = reach < len(key) and any(x.key(reach) == key[:reach] for x in reading)
            # One that can soon reuse what another is reading lets others by, but keeps its slot.
            if not waits and len(sequence.tokens) - found.length <= most:
                break
        else:
            return None
        pages = [
            *found.pages,
            *([found.tail] if found.tail is not None and found.owns_tail else []),
        ]
        self.allocator.pin(pages)
        missing = self._pages_for(sequence, len(sequence.tokens)) - len(pages)
        # One that was requeued leaves the others room, or it would soon be requeued again.
        if missing + (len(self.running) if sequence.reported else 0) > self.allocator.available:
            self.allocator.unpin(pages)
            return None
        self._place(sequence, found, pages, missing)
        reading.append(sequence)
        return sequence

    def _place(self, sequence: Sequence, found: Match, pages: list[int], missing: int) -> None:
        request, tokens, slot = sequence.request, sequence.tokens, self._free_slots.pop()
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        sequence.slot, sequence.pages = slot, pages
        sequence.length = sequence.resumed_at = found.length
        steering = request.logit_bias, request.stop_ids, request.min_tokens
        self._commands += [
            Start(
                slot, tokens.copy(), len(request.prompt), request.sampling, sequence.seed, *steering
            ),
            Assign(slot, 0, pages.copy()),
        ]
        self._grow(sequence, missing)
        if found.tail is not None and not found.owns_tail:
            self._commands.append(CopyPage(found.tail, pages[len(found.pages)]))
        if found.snapshot is not None:
            self._commands.append(Snapshot(slot, found.length, found.snapshot, restore=True))
        if self.limits.snapshots and self._caches(sequence):
            # Where two prompts have parted, a third is likely to.
            fork = found.shared if found.shared >= found.length + _WORTH_SHARING else 0
            wanted = {fork, request.boundary or 0}
            sequence.pauses = [at for at in wanted if found.length < at < len(tokens)]

    def _pages_for(self, sequence: Sequence, length: int) -> int:
        """How many more it needs for a step that brings it to this length."""
        needed = min(length + self._ahead, sequence.limit)
        return -(-needed // self.limits.page_size) - len(sequence.pages)

    def _grow(self, sequence: Sequence, count: int) -> None:
        first = len(sequence.pages)
        for _ in range(count):
            while not self.allocator.free:
                self.prefixes.evict()
            sequence.pages.append(self.allocator.take())
        self._commands.append(Assign(sequence.slot, first, sequence.pages[first:]))

    def _requeue(self) -> Sequence:
        self._release(sequence := next(reversed(self.running.values())), keep=True)
        sequence.reading, sequence.drafts, sequence.pauses = True, [], []
        self.add(sequence)
        self.waiting.move_to_end(sequence.id, last=False)
        return sequence

    def _masks(self, sequence: Sequence) -> list[object] | None:
        try:
            return sequence.masks()
        except Exception as error:
            self._fail(sequence, error)
            return None

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        self.updates.append(failure(sequence.id, error))
        self._release(sequence, keep=False)

    def _release(self, sequence: Sequence, keep: bool) -> None:
        if keep:
            self._remember(sequence, snapshot=True)
        del self.running[sequence.id]
        self._cancelled.discard(sequence.id)
        self._free_slots.append(sequence.slot)
        self.allocator.unpin(reversed(sequence.pages))
        sequence.pages = []

    def _remember(self, sequence: Sequence, snapshot: bool) -> None:
        if not (sequence.length and self._caches(sequence)):
            return
        self.prefixes.insert(key := sequence.key(sequence.length + self.limits.mtp), sequence.pages)
        saves = snapshot and self.limits.snapshots
        if saves and (number := self.prefixes.new_snapshot(key)) is not None:
            self._commands.append(Snapshot(sequence.slot, sequence.length, number, restore=False))

    def _caches(self, sequence: Sequence) -> bool:
        return self.limits.prefix_caching and sequence.request.reuse
