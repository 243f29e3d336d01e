"""A step: schedule a batch, run it on every rank, and commit what it sampled."""

import itertools
from collections import abc

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xrun.checkpoint import Checkpoint
from xrun.devices.torchrun import torchrun_place
from xrun.engine.batch import Batch, RecordSteps
from xrun.engine.distributed.rank_group import RankGroup
from xrun.engine.distributed.worker import join_torchrun
from xrun.engine.images import PromptImages
from xrun.engine.interrupts import deferring_interrupt
from xrun.engine.request import Image, Logprobs, Request, Update
from xrun.engine.runner import Output
from xrun.engine.scheduler import Limits, Scheduler
from xrun.engine.sequence import Sequence
from xrun.engine.spec_decode.speculator import Speculator
from xrun.errors import UsageError
from xrun.kernels.ops.logprobs import read_logprobs
from xrun.kernels.runtime.backend import Backend
from xrun.kernels.selfcheck.timing import KernelTime
from xrun.plan import Plan
from xrun.plan.plan import Offloading
from xrun.progress import Progress, silent
from xrun.step.program import SCORED_ROWS


class Engine:
    """For one thread at a time. `Loop` shares it."""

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
        self._ranks = RankGroup(plan, checkpoint, backend, progress)
        self.runner = self._ranks.runner
        drafting, speculator = self.runner.program.drafting, None
        if plan.speculation:
            recurrent = bool(self.runner.program.cache.unsaved_states)
            speculator = Speculator(
                plan.speculation, plan.step_sizes, plan.vocab_size, plan.block_size, recurrent
            )
        host = plan.offloading or Offloading()
        self.scheduler = Scheduler(
            Limits(
                slots=plan.max_num_seqs,
                pages=plan.num_pages,
                page_size=plan.block_size,
                chunk=plan.max_num_batched_tokens,
                scored_rows=SCORED_ROWS,
                ahead=plan.drafts + (not plan.uses_mtp) if drafting else 0,
                mtp=plan.uses_mtp,
                prefix_caching=plan.cached_prefixes > 0,
                snapshots=plan.cached_prefixes if plan.memory.state else 0,
                host_pages=host.pages,
                host_snapshots=host.snapshots,
                window=plan.window,
                window_pages=plan.window_pages,
                host_window_pages=host.window_pages,
            ),
            speculator,
        )
        self._ids = itertools.count()
        self._in_flight: Batch | None = None
        self._output = Output([], [])  # of the last step
        self._updates: list[Update] = []

    @property
    def pending(self) -> int:
        """Requests that have not ended."""
        return self.scheduler.pending

    @property
    def busy(self) -> bool:
        return bool(self.pending or self._updates)

    @property
    def is_closed(self) -> bool:
        return self._ranks.is_closed

    def add(self, request: Request) -> int:
        self.enqueue(sequence := self.accept(request))
        return sequence.id

    def accept(self, request: Request) -> Sequence:
        """Check a request and number it. Any thread may."""
        plan, tokens = self.plan, request.prompt
        if not tokens:
            raise UsageError("The prompt has no tokens. Give it some text.")
        if len(tokens) + (not request.scoring) > plan.max_model_len:
            raise plan.too_long(len(tokens))
        if not 0 <= min(tokens) <= max(tokens) < plan.vocab_size:
            raise UsageError(
                f"The prompt has a token id outside the model's {plan.vocab_size:,}.\n"
                "Use the tokenizer that belongs to this model."
            )
        sequence = Sequence(next(self._ids), request, plan.max_model_len)
        if request.images:
            sequence.images = PromptImages(request, plan)
        return sequence

    def enqueue(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def abort(self, request_id: int) -> None:
        """Drop a request. One that has ended is left alone."""
        self.scheduler.cancel(request_id)
        self._updates = [each for each in self._updates if each.request_id != request_id]

    def step(self, ahead: bool = False) -> list[Update]:
        """With `ahead`, the device is already on the next step when this returns.

        After a KeyboardInterrupt, the next call gives the interrupted step's updates.
        """
        if not self._updates:
            with deferring_interrupt() as interrupted:
                batch = self._collect()
                if not self.scheduler.updates:  # None ran ahead, or only for those cancelled since.
                    self._launch(interrupted)
                    batch = self._collect()
                updates, self.scheduler.updates = self.scheduler.updates, []
                if ahead and self.pending and not (interrupted() or self.is_closed):
                    self._launch(None)
                self._updates = self._with_prompt_logprobs(updates, batch)
        updates, self._updates = self._updates + self.scheduler.updates, []
        self.scheduler.updates = []
        return updates

    def record_steps(self) -> None:
        """Record the usual decode steps now, as a GPU does at load. A CPU waits for first use."""
        self._require_idle()
        with deferring_interrupt():
            self._ranks.launch(Batch([RecordSteps()]))
            self._ranks.collect()

    def logits(
        self, tokens: abc.Sequence[int], images: abc.Sequence[Image] = ()
    ) -> abc.Iterator[Tensor]:
        """The logits after each token, a few rows at a time, by decoding's own arithmetic."""
        self._require_idle()
        request = Request(prompt=tuple(tokens), images=tuple(images), reuse=False, scoring=True)
        request_id = self.add(request)
        try:
            while self.busy and self.step():
                assert self._output.logits is not None
                yield self._output.logits
        finally:
            self.abort(request_id)

    def profile(self, prompts: abc.Sequence[abc.Sequence[int]]) -> dict[str, list[KernelTime]]:
        """Time by kernel a decode step after all the prompts, and the first one's first chunk."""
        times: dict[str, list[KernelTime]] = {}
        drafts = min(self.plan.drafts, 3) if self.plan.step_sizes.adaptive else self.plan.drafts
        for phase, own in (("decode", prompts), ("prefill", prompts[:1])):
            self._require_idle()
            ids = [self.add(Request(prompt=tuple(each), reuse=False)) for each in own]
            try:
                while phase not in times and (batch := self.scheduler.next_batch()):
                    timed = phase == "prefill" or not batch.chunks
                    self._start(
                        batch._replace(profile=timed, depth=drafts * (phase == "decode" and timed))
                    )
                    self._collect()
                    times |= {phase: list(self._output.times)} if timed else {}
                    for sequence in self.scheduler.running.values():
                        if not sequence.reading:  # Time a full step, whatever was drafted.
                            sequence.drafts = sequence.tokens[:1] * min(drafts, sequence.room)
            finally:
                self.scheduler.updates = []
                for request_id in ids:
                    self.abort(request_id)
        return times

    def close(self) -> None:
        """End the other ranks now. Dropping the engine does the same."""
        self._ranks.close()

    def _require_idle(self) -> None:
        if self.busy:
            raise UsageError("Scoring and profiling need the engine. Let open answers end first.")
        self._collect()

    def _launch(self, interrupted: abc.Callable[[], bool] | None) -> None:
        """A tower can take minutes. It runs only for a caller who waits, and Ctrl-C stops it."""
        if (batch := self.scheduler.next_batch()) is None:
            self._ranks.check()
            return
        images = [
            image
            for span in batch.chunks
            for image in self.scheduler.running[span.request_id].request.images
            if image.key in (key for _, _, key in span.images)
        ]
        if images and not (interrupted and self._ranks.encode_images(images, interrupted)):
            self.scheduler.take_back(batch)
        else:
            self._start(batch)

    def _start(self, batch: Batch) -> None:
        self._ranks.launch(batch)
        self._in_flight = batch

    def _collect(self) -> Batch | None:
        if self._in_flight is None:
            return None
        batch, self._in_flight = self._in_flight, None
        self._output, seconds = self._ranks.collect()
        if self.scheduler.speculator:
            self.scheduler.speculator.timed(batch, self._output.timing)
        self.scheduler.commit(batch, self._output.samples, self._output.drafts, seconds)
        return batch

    def _with_prompt_logprobs(self, updates: list[Update], batch: Batch | None) -> list[Update]:
        """With their log-probabilities, and the cause of an error."""
        top, wanted, place = self._output.top_logits, {}, 0
        if batch and top is not None:
            for span, own in zip(
                (*batch.decoding, *batch.chunks), self._output.samples, strict=True
            ):
                if span.logprobs is not None:
                    wanted[span.request_id] = top[place:], span.logprobs
                place += len(own)
        top, of_prompts = self._output.prompt_top_logits, {}
        if batch and top is not None:
            for span in batch.chunks:
                rows, top = top[: len(span.logprob_rows)], top[len(span.logprob_rows) :]
                of_prompts[span.request_id] = _logprobs(rows, span.prompt_logprobs)
        for index, update in enumerate(updates):
            if update.request_id in of_prompts:
                update = update._replace(prompt_logprobs=of_prompts[update.request_id])
            if update.request_id in wanted:
                rows, count = wanted[update.request_id]
                update = update._replace(logprobs=_logprobs(rows[: len(update.tokens)], count))
            if update.finish == "error" and not update.error:
                update = update._replace(error=self.plan.not_finite())
            updates[index] = update
        return updates


def _logprobs(rows: abc.Iterable[NDArray[np.float32]], count: int) -> tuple[Logprobs, ...]:
    return tuple(Logprobs(own, tuple(best[:count])) for own, best in map(read_logprobs, rows))
