"""The host's side of the loop: which request holds which slot and pages, and what runs next."""

import itertools
import secrets
from collections import abc, deque

from torch import Tensor

from xrun.checkpoint import Checkpoint
from xrun.engine.interrupts import deferring_interrupt
from xrun.engine.request import Request, Update
from xrun.engine.runner import Rows, Runner, open_backend
from xrun.engine.sequence import Sequence
from xrun.errors import UsageError
from xrun.kernels.backend import Backend
from xrun.kernels.operand import divide_up
from xrun.kernels.ops.sample import NOT_FINITE, encode_settings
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
        self.runner = Runner(plan, checkpoint, backend or open_backend(plan), progress)
        self._ids = itertools.count()
        self._waiting: deque[Sequence] = deque()
        self._running: dict[int, Sequence] = {}
        self._updates: list[Update] = []
        # Stacks, so that a light load keeps touching the same memory.
        self._free_slots = list(reversed(range(plan.max_num_seqs)))
        self._free_pages = list(reversed(range(plan.num_pages)))

    @property
    def pending(self) -> int:
        """Requests that have not ended."""
        return len(self._waiting) + len(self._running)

    @property
    def busy(self) -> bool:
        return bool(self.pending or self._updates)

    def add(self, request: Request) -> int:
        self._check(request.prompt, spare=1)
        if request.max_tokens is not None:
            check_number("max_tokens", request.max_tokens, 1, 2**63 - 1, whole=True)
        sequence = Sequence(next(self._ids), request, self.plan.max_model_len)
        self._waiting.append(sequence)
        return sequence.id

    def abort(self, request_id: int) -> None:
        """Drop a request. One that has ended is left alone."""
        if request_id in self._running:
            self._release(self._running.pop(request_id))
        else:
            self._waiting = deque(each for each in self._waiting if each.id != request_id)
        self._updates = [each for each in self._updates if each.request_id != request_id]

    def step(self) -> list[Update]:
        """After a KeyboardInterrupt, the next call gives the interrupted step's updates."""
        if not self._updates:
            with deferring_interrupt():
                self._admit()
                reading = (each for each in self._running.values() if each.unread_prompt)
                if sequence := next(reading, None):
                    self._updates = [self._prefill(sequence)]
                elif self._running:
                    self._updates = self._decode(list(self._running.values()))
        updates, self._updates = self._updates, []
        return updates

    def logits(self, tokens: abc.Sequence[int]) -> abc.Iterator[Tensor]:
        """The logits after each token, a few rows at a time, by decoding's own arithmetic."""
        self._check(tokens, spare=0)
        request = Request(prompt=tuple(tokens), max_tokens=1)
        sequence = Sequence(next(self._ids), request, self.plan.max_model_len)
        if not self._place(sequence):
            raise UsageError("Scoring needs a free slot. Let the running requests end first.")
        try:
            size = self.runner.programs.scored_rows
            for start in range(0, len(tokens), size):
                rows = Rows(sequence.slot, start, tokens[start : start + size])
                yield self.runner.score(rows).to("cpu", copy=True)
        finally:
            self._release(sequence)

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

    def _admit(self) -> None:
        while self._waiting and self._place(sequence := self._waiting[0]):
            self._running[sequence.id] = self._waiting.popleft()
            prompt, sampling = sequence.request.prompt, sequence.request.sampling
            seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
            settings = encode_settings(sampling, len(prompt), seed)
            self.runner.configure(sequence.slot, prompt, settings)

    def _place(self, sequence: Sequence) -> bool:
        """Reserve all that the sequence could ever need, so that nothing is preempted."""
        count = divide_up(sequence.limit, self.plan.block_size)
        if not self._free_slots or count > len(self._free_pages):
            return False
        sequence.slot = self._free_slots.pop()
        sequence.pages = [self._free_pages.pop() for _ in range(count)]
        self.runner.assign(sequence.slot, sequence.pages)
        return True

    def _release(self, sequence: Sequence) -> None:
        self._free_slots.append(sequence.slot)
        self._free_pages += reversed(sequence.pages)

    def _prefill(self, sequence: Sequence) -> Update:
        start = sequence.length
        count = min(sequence.unread_prompt, self.plan.max_num_batched_tokens)
        token = self.runner.prefill(
            Rows(sequence.slot, start, sequence.tokens[start : start + count])
        )
        sequence.length += count
        if sequence.unread_prompt and token != NOT_FINITE:
            return Update(request_id=sequence.id, prefilled=count)
        return self._commit(sequence, [token], prefilled=count)

    def _decode(self, batch: list[Sequence]) -> list[Update]:
        rows = [Rows(each.slot, each.length, each.tokens[-1:]) for each in batch]
        samples = self.runner.decode(rows)
        return [self._commit(each, [token]) for each, token in zip(batch, samples, strict=True)]

    def _commit(self, sequence: Sequence, samples: list[int], prefilled: int = 0) -> Update:
        tokens, finish = sequence.extend(samples)
        if finish:
            self._release(self._running.pop(sequence.id))
        return Update(
            request_id=sequence.id,
            tokens=tokens,
            prefilled=prefilled,
            finish=finish,
            error=self.plan.not_finite() if finish == "error" else None,
        )
