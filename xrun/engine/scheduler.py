"""Decides what each step does. It is plain Python over integers, and knows of no device."""

import operator
from collections import OrderedDict, abc
from dataclasses import dataclass
from itertools import islice
from math import inf

from xrun.engine.batch import Assign, Batch, Command, CopyPage, RestorePages, Snapshot, Span, Start
from xrun.engine.kv_cache.page_pool import PageAllocator
from xrun.engine.kv_cache.prefix_cache import Match, PrefixCache
from xrun.engine.kv_cache.sliding_window import WindowPages
from xrun.engine.kv_cache.snapshots import EvictionPriority, Saved, Snapshots
from xrun.engine.request import Finish, Update, failure
from xrun.engine.scoring_share import ScoringShare
from xrun.engine.sequence import Sequence
from xrun.engine.spec_decode.speculator import Speculator
from xrun.sampling import NOT_FINITE

_WORTH_SHARING = 32  # tokens that a request must stand to gain, for a wait or for a snapshot


@dataclass(frozen=True, kw_only=True)
class Limits:
    slots: int
    pages: int
    page_size: int
    chunk: int  # the budget of prompt tokens in a step, beside those that decode
    scored_rows: int  # the same for a request that is scored
    ahead: int = 0  # positions that a drafter's network writes past a span
    mtp: bool = False
    prefix_caching: bool = True
    snapshots: int = 0  # of recurrent state, if the model has any
    host_pages: int = 0
    host_snapshots: int = 0
    window: int = 0  # of the layers that have pages apart, if any do
    window_pages: int = 0
    host_window_pages: int = 0


class Scheduler:
    """Running sequences decode, and the budget goes to prompts in the order of their arrival,
    except that short ones pass a long one that is being read.

    Pages are taken as a sequence grows. When they run out, cached prefixes go first, and then the
    sequence admitted last waits to read its tokens again. So the first always advances.
    """

    def __init__(self, limits: Limits, speculator: Speculator | None = None) -> None:
        self.limits, self.speculator = limits, speculator
        self._commands: list[Command] = []  # for the next batch; the caches add theirs
        self.allocator, self.host = PageAllocator(limits.pages), PageAllocator(limits.host_pages)
        self.snapshots = Snapshots(limits.snapshots, limits.host_snapshots, self._commands)
        sizes = limits.window, limits.window_pages, limits.host_window_pages, limits.page_size
        self.windows = WindowPages(*sizes, self._commands) if limits.window else None
        pools = self.allocator, self.host, self.snapshots, self.windows
        self.prefixes = PrefixCache(*pools, limits.page_size, limits.mtp, self._commands)
        self.waiting = OrderedDict[int, Sequence]()
        self.running: dict[int, Sequence] = {}  # in the order of admission
        self.updates: list[Update] = []  # for the caller to take
        self._free_slots = list(reversed(range(limits.slots)))
        self._cancelled: set[int] = set()
        self._scoring_share = ScoringShare()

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
        if self.speculator:
            self.speculator.choose([x for x in self.running.values() if not x.reading])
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
        others_run = not all(map(_scores_prompt, self.running.values()))
        scored_rows = self._scoring_share.most_rows(others_run)
        while budget and (reader := unread.pop(0) if unread else self._admit(reading)):
            rows = int(min(budget, scored_rows)) if _scores_prompt(reader) else budget
            span = self._read(reader, rows) if rows else None
            if span:
                chunks.append(span)
                budget, scoring = budget - len(span.tokens), reader.request.scoring
                scored_rows -= len(span.tokens) if _scores_prompt(reader) else 0
        if not (decoding or chunks):
            return None
        commands, self._commands[:] = self._commands.copy(), []
        batch = Batch(commands, decoding, chunks, scoring)
        return self.speculator.order(batch, self.running) if self.speculator else batch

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
        """Take each span's samples, and what a network drafted after them."""
        self._scoring_share.note_step(
            seconds,
            scored=any(_scores_prompt(self.running[span.request_id]) for span in batch.chunks),
            served_others=not all(map(_scores_prompt, self.running.values())),
        )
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
            if self.speculator and not finish:
                self.speculator.observe(sequence, tokens, proposed)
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
        if length + len(tokens) + self.limits.ahead > len(sequence.pages) * self.limits.page_size:
            missing = self._pages_for(sequence, length + len(tokens))
            while missing > self.allocator.available:
                if self._preempt() is sequence:
                    return None
            pages = self._take(missing)
            self._commands.append(Assign(sequence.slot, len(sequence.pages), pages))
            sequence.pages += pages
        if self.windows:
            while not self.windows.claim(sequence.slot, length, length + len(tokens), len(tokens)):
                if self._preempt() is sequence:
                    return None
            self.windows.slide(sequence.slot, length, length + len(tokens))
        offset = sequence.images.offset if sequence.images else 0
        return Span(
            sequence.id,
            sequence.slot,
            length,
            tokens,
            logprobs=request.logprobs,
            masks=masks,
            quoting=sequence.quoting(),
            offset=offset,
        )

    def _read(self, sequence: Sequence, budget: int) -> Span | None:
        start, tokens, request = sequence.length, sequence.tokens, sequence.request
        if request.scoring:
            budget = min(budget, self.limits.scored_rows)
        end = min(start + budget, len(tokens), *(at for at in sequence.pauses if at > start))
        span = Span(sequence.id, sequence.slot, start, tokens[start:end])
        if self.windows:
            self.windows.slide(sequence.slot, start, end)
        if images := sequence.images:  # The MTP head reads one token further.
            places = images.places(start, end + self.limits.mtp)
            span = span._replace(positions=images.positions(start, end + 1), images=places)
        if request.prompt_logprobs is not None:  # A preempted one has reported some.
            rows = range(
                max(sequence.reported - start, 0), min(end, len(request.prompt) - 1) - start
            )
            span = span._replace(logprob_rows=rows, prompt_logprobs=request.prompt_logprobs)
        if end < len(tokens):
            return span._replace(following=tokens[end])
        if (masks := self._masks(sequence)) is None:
            return None
        return span._replace(logprobs=request.logprobs, masks=masks, quoting=sequence.quoting())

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
        self.allocator.pin(pages := found.pages.values())
        missing = self._pages_for(sequence, len(sequence.tokens)) - len(pages)
        # One that was preempted leaves the others room, or it would soon be preempted again.
        fits = missing + (len(self.running) if sequence.reported else 0) <= self.allocator.available
        reads = self._free_slots[-1], found.length, len(sequence.tokens), self.limits.chunk
        if not fits or (self.windows and not self.windows.claim(*reads)):
            self.allocator.unpin(pages)
            return None
        self._place(sequence, found, missing)
        reading.append(sequence)
        return sequence

    def _place(self, sequence: Sequence, found: Match, missing: int) -> None:
        request, tokens, slot = sequence.request, sequence.tokens, self._free_slots.pop()
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        if self._caches(sequence) and sequence.slot < 0:  # A preempted one has been counted.
            sequence.converses = self.prefixes.note_turn(sequence.key(request.boundary or None))
        if self.windows:  # first, since making room for the other pages may drop the prefix's last
            self.windows.resume(slot, found.length, found.window, self.prefixes.clock)
        self.host.pin(places := list(found.spilled.values()))  # Making room spills other pages.
        new, count = iter(self._take(missing)), len(found.pages) + missing
        self.host.unpin(places)
        pages = [found.pages[at] if at in found.pages else next(new) for at in range(count)]
        sequence.slot, sequence.pages = slot, pages
        sequence.length = sequence.resumed_at = sequence.saved_at = found.length
        if self.speculator:
            self.speculator.start(sequence)
        steering = request.logit_bias, request.stop_ids, request.min_tokens
        self._commands += [
            Start(
                slot, tokens.copy(), len(request.prompt), request.sampling, sequence.seed, *steering
            ),
            Assign(slot, 0, pages.copy()),
        ]
        if found.tail is not None:  # It comes first, since its source may be one of the new pages.
            target = pages[found.length // self.limits.page_size]
            self._commands.append(CopyPage(found.tail, target))
        if places:
            self._commands.append(RestorePages([pages[at] for at in found.spilled], places))
            self._remember(sequence, snapshot=False)
        if found.snapshot is not None:
            self._commands.append(Snapshot(slot, found.length, found.snapshot, restore=True))
        if self._caches(sequence):
            # Where two prompts have parted, a third is likely to.
            fork = found.shared if found.shared >= found.length + _WORTH_SHARING else 0
            wanted = (at for at in {fork, request.boundary or 0} if found.length < at < len(tokens))
            sequence.pauses = [at for at in wanted if self._is_lost(at, len(tokens))]

    def _is_lost(self, length: int, end: int) -> bool:
        """Whether a prefix of this length can be kept only before the prompt is read to its end."""
        slides = self.windows and self.windows.first(length) < self.windows.first(end - 1)
        return bool(self.limits.snapshots or slides)

    def _pages_for(self, sequence: Sequence, length: int) -> int:
        """How many more it needs for a step that brings it to this length."""
        needed = min(length + self.limits.ahead, sequence.limit)
        return -(-needed // self.limits.page_size) - len(sequence.pages)

    def _take(self, count: int) -> list[int]:
        self.prefixes.make_room(count)
        pages = [self.allocator.take() for _ in range(count)]
        if self.speculator:
            self.speculator.forget(pages)
        return pages

    def _preempt(self) -> Sequence:
        sequence = next(reversed(self.running.values()))
        self._remember(
            sequence, snapshot=True, least=EvictionPriority.SHARED
        )  # It will be back for it.
        self._release(sequence, keep=False)
        sequence.reading, sequence.drafts, sequence.pauses = True, [], []
        self.add(sequence)
        self.waiting.move_to_end(sequence.id, last=False)
        return sequence

    def _masks(self, sequence: Sequence) -> list[object] | None:
        """None if the sequence has failed, or sits out this step until its mask is ready."""
        constraint = sequence.request.constraint
        try:
            if constraint and not sequence.reading and not constraint.is_ready():
                sequence.drafts = []
                return None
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
        if self.speculator:
            self.speculator.stop(sequence)
        del self.running[sequence.id]
        self._cancelled.discard(sequence.id)
        self._free_slots.append(sequence.slot)
        self.allocator.unpin(reversed(sequence.pages))
        sequence.pages = []
        if self.windows:
            self.windows.release(sequence.slot)

    def _remember(
        self, sequence: Sequence, snapshot: bool, least: EvictionPriority = EvictionPriority.SPENT
    ) -> None:
        if not (sequence.length and self._caches(sequence)):
            return
        limits, key = self.limits, sequence.key(sequence.length + self.limits.mtp)
        # A prompt that fills much of the cache costs too much to lose, even in a first turn.
        favour = sequence.converses or 4 * len(sequence.pages) > limits.pages
        self.prefixes.insert(key, sequence.slot, sequence.pages, favour)
        if snapshot and limits.snapshots:
            worth, turn = self._worth(sequence)
            saved = Saved(key, max(worth, least), sequence.length - sequence.saved_at, turn)
            base = sequence.resumed_at + limits.mtp
            if (number := self.snapshots.add(saved, base, self.prefixes.clock)) is not None:
                self._commands.append(Snapshot(sequence.slot, sequence.length, number, False))
            sequence.saved_at = sequence.length

    def _worth(self, sequence: Sequence) -> tuple[EvictionPriority, int]:
        """Of a snapshot at its length, and the turn that the snapshot belongs to."""
        length, boundary, mtp = sequence.length, sequence.request.boundary, self.limits.mtp
        if boundary and length > boundary:
            return (
                EvictionPriority.UNTRIED if sequence.converses else EvictionPriority.ANSWER
            ), boundary + mtp
        if length != boundary and length in sequence.pauses:  # where two prompts part
            return (EvictionPriority.UNTRIED if sequence.converses else EvictionPriority.SHARED), 0
        return (
            EvictionPriority.CONVERSATION if sequence.converses else EvictionPriority.UNTRIED
        ), length + mtp

    def _caches(self, sequence: Sequence) -> bool:
        return self.limits.prefix_caching and sequence.request.reuse


def _scores_prompt(sequence: Sequence) -> bool:
    return sequence.request.prompt_logprobs is not None or sequence.request.follows_scoring
