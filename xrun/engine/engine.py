"""The host's side of the loop: which requests wait, and what runs next."""

import itertools
import operator
import secrets
from collections import abc, deque
from dataclasses import replace
from time import perf_counter

from torch import Tensor

from xrun.checkpoint import Checkpoint
from xrun.devices.torchrun import torchrun_place
from xrun.engine.interrupts import deferring_interrupt
from xrun.engine.ngram import NgramDrafter
from xrun.engine.placement import Placement
from xrun.engine.rank_group import RankGroup
from xrun.engine.request import MOST_LOGPROBS, Image, Request, Update
from xrun.engine.runner import Rows, Runner, Sampled
from xrun.engine.sequence import Sequence
from xrun.engine.worker import join_torchrun
from xrun.errors import UsageError
from xrun.kernels.backend import Backend
from xrun.kernels.ops.sample import NOT_FINITE, encode_settings
from xrun.kernels.runtime.timing import KernelTime
from xrun.plan import Plan
from xrun.progress import Progress, silent
from xrun.sampling import check_number


class Engine:
    """A step reads one chunk of one prompt if any is unread, and else decodes every slot."""

    def __init__(
        self,
        plan: Plan,
        checkpoint: Checkpoint,
        progress: Progress = silent,
        *,
        backend: Backend | None = None,
    ) -> None:
        self.plan = plan
        if (place := torchrun_place()) and place.rank:
            join_torchrun(place)
        self._rank_group = RankGroup(plan, checkpoint, backend, progress)
        self.runner = self._rank_group.runner
        self._ids = itertools.count()
        self._waiting: deque[Sequence] = deque()
        self._running: dict[int, Sequence] = {}
        self._updates: list[Update] = []
        self._placement = Placement(plan, self._rank_group)

    @property
    def pending(self) -> int:
        """Requests that have not ended."""
        return len(self._waiting) + len(self._running)

    @property
    def busy(self) -> bool:
        return bool(self.pending or self._updates)

    @property
    def is_closed(self) -> bool:
        return self._rank_group.is_closed

    def add(self, request: Request) -> int:
        self.enqueue(sequence := self.accept(request))
        return sequence.id

    def accept(self, request: Request) -> Sequence:
        """Check a request and number it. Any thread may."""
        self._check(request.prompt, spare=1)
        if request.max_tokens is not None:
            check_number("max_tokens", request.max_tokens, 1, 2**63 - 1, whole=True)
        if request.logprobs is not None:
            check_number("logprobs", request.logprobs, 0, MOST_LOGPROBS, whole=True)
        return Sequence(next(self._ids), request, self.plan)

    def enqueue(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def abort(self, request_id: int) -> None:
        """Drop a request. One that has ended is left alone."""
        if request_id in self._running:
            self._placement.release(self._running.pop(request_id), keep=True)
        else:
            self._waiting = deque(each for each in self._waiting if each.id != request_id)
        self._updates = [each for each in self._updates if each.request_id != request_id]

    def step(self, ahead: bool = False) -> list[Update]:
        """After a KeyboardInterrupt, the next call gives the interrupted step's updates."""
        started = perf_counter()
        if not self._updates:
            with deferring_interrupt() as interrupted:
                reading = (each for each in self._running.values() if each.unread_prompt)
                if sequence := next(reading, None) or self._admit():
                    self._updates = self._prefill(sequence, interrupted)
                elif self._running:
                    self._updates = self._decode(list(self._running.values()))
        updates, self._updates = self._updates, []
        return [replace(each, seconds=perf_counter() - started) for each in updates]

    def record_steps(self) -> None:
        """Record every size of decode step now. Otherwise each is recorded on first use."""
        with deferring_interrupt():
            self._rank_group.step(Runner.record_steps)

    def profile(self, prompts: abc.Sequence[abc.Sequence[int]]) -> dict[str, list[KernelTime]]:
        """Time the first prompt's first chunk, and a decode step after them all, by kernel."""
        sequences = []
        try:
            for prompt in prompts:
                self._check(prompt, spare=self.plan.drafts + 2)
                request = Request(prompt=tuple(prompt), max_tokens=self.plan.drafts + 2)
                if not self._start(sequence := Sequence(-1, request, self.plan), reuse=False):
                    break
                sequences.append(sequence)
                for start in range(0, len(prompt), size := self.plan.max_num_batched_tokens):
                    self._rank_group.step(
                        Runner.prefill,
                        Rows(sequence.slot, start, prompt[start : start + size]),
                        None,
                    )
            if not sequences:
                raise UsageError("Profiling needs a free slot. Let the running requests end first.")
            tokens = [prompts[0][0]] * (self.plan.drafts + 1)
            batch = [Rows(x.slot, len(x.tokens), tokens, x.limit) for x in sequences]
            chunk = Rows(sequences[0].slot, 0, prompts[0][: self.plan.max_num_batched_tokens])
            return {
                "decode": self._rank_group.step(Runner.profile, batch, False),
                "prefill": self._rank_group.step(Runner.profile, [chunk], True),
            }
        finally:
            for sequence in sequences:
                self._placement.release(sequence, keep=False)

    def close(self) -> None:
        """End the other ranks now. Dropping the engine does the same."""
        self._rank_group.close()

    def logits(
        self, tokens: abc.Sequence[int], images: abc.Sequence[Image] = ()
    ) -> abc.Iterator[Tensor]:
        """The logits after each token, a few rows at a time, by decoding's own arithmetic."""
        self._check(tokens, spare=0)
        request = Request(prompt=tuple(tokens), images=tuple(images), max_tokens=1)
        sequence = Sequence(next(self._ids), request, self.plan)
        if not self._placement.place(sequence, reuse=False):
            raise UsageError("Scoring needs a free slot. Let the running requests end first.")
        try:
            size = self.runner.programs.scored_rows
            for start in range(0, len(tokens), size):
                rows = self._chunk(sequence, start, min(start + size, len(tokens)))
                with deferring_interrupt():
                    self._encode_images(sequence, rows, lambda: False)
                    scored = self._rank_group.step(Runner.score, rows)
                yield scored
        finally:
            self._placement.release(sequence, keep=False)

    def _check(self, tokens: abc.Sequence[int], spare: int) -> None:
        plan = self.plan
        if not tokens:
            raise UsageError("The prompt has no tokens. Give it some text.")
        if len(tokens) + spare > plan.max_model_len:
            raise plan.too_long(len(tokens))
        if not 0 <= min(tokens) <= max(tokens) < plan.vocab_size:
            raise UsageError(
                f"The prompt has a token id outside the model's {plan.vocab_size:,}.\n"
                "Use the tokenizer that belongs to this model."
            )

    def _admit(self) -> Sequence | None:
        """One at a time, so that each can reuse the prompt of the one before."""
        if not (self._waiting and self._start(sequence := self._waiting[0], reuse=True)):
            return None
        self._running[sequence.id] = self._waiting.popleft()
        return sequence

    def _start(self, sequence: Sequence, reuse: bool) -> bool:
        if not self._placement.place(sequence, reuse):
            return False
        prompt, sampling = sequence.request.prompt, sequence.request.sampling
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        self._rank_group.later(
            Runner.configure, sequence.slot, prompt, encode_settings(sampling, len(prompt), seed)
        )
        if (requested := self.plan.speculation) and requested.method == "ngram":
            sequence.drafter = NgramDrafter(
                requested.prompt_lookup_min, requested.prompt_lookup_max
            )
        return True

    def _chunk(self, sequence: Sequence, start: int, end: int) -> Rows:
        # The MTP head reads one token further.
        images = sequence.images.within(start, end + self.plan.uses_mtp)
        return Rows(
            sequence.slot,
            start,
            sequence.request.prompt[start:end],
            sequence.limit,
            positions=sequence.images.positions(start, end + 1),
            images=[(x.start - start, self.plan.image_tokens(x.grid), x.key) for x in images],
        )

    def _encode_images(
        self, sequence: Sequence, rows: Rows, interrupted: abc.Callable[[], bool]
    ) -> bool:
        """A tower can take minutes, and changes no state, so Ctrl-C need not wait for it."""
        keys = {key for _, _, key in rows.images}
        images = [image for image in sequence.request.images if image.key in keys]
        rank_group = self._rank_group
        return not images or rank_group.lead(
            Runner.encode_images, images, lambda: interrupted() or rank_group.is_closed
        )

    def _prefill(self, sequence: Sequence, interrupted: abc.Callable[[], bool]) -> list[Update]:
        start, prompt = sequence.length, sequence.request.prompt
        pauses = (at for at in sequence.pauses if at > start)
        end = min(start + self.plan.max_num_batched_tokens, len(prompt), *pauses)
        rows = self._chunk(sequence, start, end)
        if not self._encode_images(sequence, rows, interrupted):
            return []
        if end == len(prompt):
            rows = rows._replace(masks=sequence.masks(), logprobs=sequence.request.logprobs)
        sampled = self._rank_group.step(
            Runner.prefill, rows, prompt[end] if end < len(prompt) else None
        )
        sequence.length, cached, sequence.cached = end, sequence.cached, 0
        if sequence.unread_prompt and sampled.samples != [NOT_FINITE]:
            update = Update(request_id=sequence.id)
        else:
            update = self._commit(sequence, sampled)
        # Pages serve at any length, so without snapshots one entry at the end covers all.
        worth_keeping = end in sequence.pauses if self.plan.memory.state else end == len(prompt)
        if worth_keeping and not update.finish:
            self._placement.remember(sequence)
        return [replace(update, prefilled=end - start, cached=cached)]

    def _decode(self, batch: list[Sequence]) -> list[Update]:
        rows = []
        for each in batch:
            masks = each.masks()
            tokens = [each.tokens[-1], *each.drafts]
            logprobs, offset = each.request.logprobs, each.images.offset
            rows.append(Rows(each.slot, each.length, tokens, each.limit, masks, logprobs, offset))
        return list(map(self._commit, batch, self._rank_group.step(Runner.decode, rows)))

    def _commit(self, sequence: Sequence, sampled: Sampled) -> Update:
        drafts = sequence.drafts
        tokens, finish = sequence.extend(sampled.samples)
        if finish:
            self._placement.release(self._running.pop(sequence.id), keep=finish != "error")
        elif sequence.drafter:
            sequence.propose(sequence.drafter.draft(sequence.tokens, self.plan.drafts))
        else:
            sequence.propose(sampled.drafts)
        return Update(
            request_id=sequence.id,
            tokens=tokens,
            logprobs=tuple(sampled.logprobs[: len(tokens)]),
            drafted=len(drafts),
            accepted=sum(map(operator.eq, tokens, drafts)),
            finish=finish,
            error=self.plan.not_finite() if finish == "error" else None,
        )
