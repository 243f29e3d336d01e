"""The one step, as a list of ops, with the buffers that it reads and writes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.backend import Run
from xrun.kernels.buffers import StepBuffers
from xrun.kernels.config import MANY_ROWS
from xrun.kernels.group import Group
from xrun.kernels.memory import Arena, Workspace
from xrun.kernels.operand import divide_up
from xrun.kernels.ops import logprobs
from xrun.kernels.ops.sample import BIASES_WORDS, SETTINGS_WORDS, Split
from xrun.kernels.spans import Segment, Spans
from xrun.models.cache import Cache, CacheConfig
from xrun.models.decoder import Decoder
from xrun.models.images import ImageEmbedding
from xrun.models.step import Step

SCORED_ROWS = 32  # rows that get logits at once when a text is scored


class StepShape(NamedTuple):
    """All that a step's ops depend on. The rest is in its buffers."""

    decoding: int  # spans, which come first. Each of their rows is sampled.
    rows: int  # theirs
    chunks: tuple[
        tuple[int, int], ...
    ] = ()  # of prompts: start and count. The last row is sampled.
    logprobs: bool = False
    scoring: bool = False  # It gives the logits of every row, and samples none.
    explained: int = 0  # rows of prompts whose next tokens get log-probabilities


class StepProgram:
    def __init__(
        self, model: Decoder, geometry: CacheConfig, workspace: Workspace, group: Group
    ) -> None:
        self.model, self.geometry, self.workspace, self.group = model, geometry, workspace, group
        slots, self.widest = geometry.slots, geometry.drafts + 1
        sampled, rows = slots * self.widest, slots * self.widest + geometry.chunk
        self.arena = Arena(workspace.device)
        self.cache = Cache(model.mixers, geometry, self.arena)
        self.settings = self.arena((slots, SETTINGS_WORDS), torch.int32)
        self.biases = self.arena((slots, BIASES_WORDS), torch.int32)
        self.histories = self.arena((slots, geometry.context), torch.int32)
        self.masks = self.arena((sampled, divide_up(model.vocabulary, 32)), torch.int32)
        self.inputs = StepBuffers(
            workspace.device,
            {
                "spans": (slots, 4),
                "drafting": (slots, 4),  # as Accept takes it
                "each": (slots,),  # 0, 1, 2...
                "filters": (2,),  # whether any row uses top-k; top-p
                "owners": (rows,),
                "tokens": (rows,),
                "positions": (rows, model.axes),
                "next_positions": (rows, model.axes),  # of the token after each row
                # The same of the rows that are sampled, unless all are.
                "sampled_rows": (sampled,),
                "sampled_spans": (slots, 4),
                "sampled_owners": (sampled,),
                "sampled_tokens": (sampled,),
                "masked": (sampled,),  # whether the row has a mask
                "logprobs": (sampled,),  # as TopLogits takes it
            },
        )
        self.inputs.host["each"][:] = range(slots)
        # The chain is each sequence's newest token, then its drafts.
        self.outputs = StepBuffers(
            workspace.device, {"samples": (sampled,), "chain": (self.widest, slots)}
        )
        found = (group.size, logprobs.WIDTH)
        self.top = StepBuffers(workspace.device, {"logits": (sampled, *found)})
        # Apart from the others, since few steps have to send them.
        self.explaining = StepBuffers(
            workspace.device,
            dict.fromkeys(("rows", "tokens", "logprobs"), (geometry.chunk,))
            | {"logits": (geometry.chunk, *found)},
        )

    def extremes(self) -> list[StepShape]:
        """Between them, these use every kernel and the most of every buffer."""
        slots, chunk, widest = self.geometry.slots, self.geometry.chunk, self.widest
        shapes = [
            StepShape(slots - 1, (slots - 1) * widest, ((0, chunk),)),
            StepShape(0, 0, ((0, min(chunk, SCORED_ROWS)),), scoring=True),
            StepShape(0, 0, ((0, min(chunk, SCORED_ROWS)),), explained=min(chunk, SCORED_ROWS)),
            StepShape(slots, slots * widest, logprobs=True),
            StepShape(1, widest),
            StepShape(1, 1),
        ]
        return list(dict.fromkeys(shapes))

    def __call__(
        self, shape: StepShape, run: Run, embeddings: Sequence[ImageEmbedding] = ()
    ) -> Tensor:
        """Append each span's rows to its sequence, sample and draft. Gives this rank's logits."""
        inputs, segments = self.inputs.device, self._segments(shape)
        spans, rows = segments[-1].spans.stop, segments[-1].rows.stop
        step = Step(
            run=run,
            workspace=self.workspace,
            group=self.group,
            cache=self.cache,
            spans=Spans(inputs["spans"][:spans], inputs["owners"][:rows]),
            segments=segments,
            tokens=inputs["tokens"][:rows],
            positions=inputs["positions"][:rows],
            embeddings=embeddings,
            prompt_rows=rows - shape.rows,
        )
        hidden = picked = self.model(step)
        if shape.scoring:
            return self.model.logits(step, hidden)
        self._explain_prompts(step, hidden.values, shape.explained)
        last, count = step, shape.rows + len(shape.chunks)
        if shape.chunks:
            own = Spans(inputs["sampled_spans"][:spans], inputs["sampled_owners"][:count])
            last = replace(step, spans=own, tokens=inputs["sampled_tokens"][:count], prompt_rows=0)
            picked = self.workspace.operand("picked", count, hidden.values.shape[1])
            run(ops.Gather(x=hidden.values, rows=inputs["sampled_rows"][:count], out=picked))
        logits, samples = self.model.logits(last, picked), self.outputs.device["samples"]
        self._sample(last, logits, samples)
        if shape.logprobs:
            self._explain(step, logits, samples, inputs["logprobs"], self.top.device["logits"])
        self._draft(step, hidden.values)
        return logits

    def _segments(self, shape: StepShape) -> list[Segment]:
        """Those that decode; then each long chunk alone, and short ones together."""
        span, row, segments = shape.decoding, shape.rows, []
        if span:
            widest = 1 if row == span else self.widest
            segments.append(Segment(range(span), range(row), widest, drafted=widest > 1))
        for _, alike in groupby(shape.chunks, lambda chunk: chunk[1] >= MANY_ROWS and object()):
            starts, counts = zip(*alike, strict=True)
            spans, rows = range(span, span + len(counts)), range(row, row + sum(counts))
            start = starts[0] if counts[0] >= MANY_ROWS else None
            segments.append(Segment(spans, rows, max(counts), start))
            span, row = spans.stop, rows.stop
        return segments

    def _explain_prompts(self, step: Step, hidden: Tensor, count: int) -> None:
        """A few rows at a time, since a chunk's logits would take gigabytes."""
        for first in range(0, count, SCORED_ROWS):
            rows, tokens, wanted, out = (
                each[first : min(first + SCORED_ROWS, count)]
                for each in self.explaining.device.values()
            )
            picked = self.workspace.operand("picked", len(rows), hidden.shape[1])
            step.run(ops.Gather(x=hidden, rows=rows, out=picked))
            logits = self.model.logits(replace(step, prompt_rows=0), picked)
            self._explain(step, logits, tokens, wanted, out)

    def _explain(
        self, step: Step, logits: Tensor, tokens: Tensor, wanted: Tensor, out: Tensor
    ) -> None:
        """Find what the log-probabilities of these tokens need."""
        top = ops.TopLogits(
            logits=logits,
            wanted=wanted,
            samples=tokens,
            first_token=self.model.own_tokens.start,
            rank=self.group.rank,
            out=out[: len(logits)].view(torch.float32),
        )
        step.run(top)
        step.summed(top.out)

    def _sample(self, step: Step, logits: Tensor, out: Tensor, drafting: bool = False) -> None:
        split = Split(self.group, self.model.own_tokens.start, self.inputs.host["filters"])
        step.run(
            ops.Sample(
                logits=logits,
                vocabulary=self.model.vocabulary,
                spans=step.spans,
                tokens=step.tokens,
                settings=self.settings,
                biases=self.biases,
                histories=self.histories,
                samples=out,
                masked=None if drafting else self.inputs.device["masked"],
                masks=self.masks,
                split=split if self.group.size > 1 else None,
            )
        )

    def _draft(self, step: Step, hidden: Tensor) -> None:
        """Run the MTP head over the rows that were kept, then on its own drafts."""
        model, head, inputs = self.model, self.model.mtp, self.inputs.device
        if head is None:
            return
        count, depth = len(step.spans), self.geometry.drafts
        chain = self.outputs.device["chain"][:, :count]
        integers = partial(self.workspace.take, dtype=torch.int32)
        accept = ops.Accept(
            spans=step.spans,
            drafting=inputs["drafting"][:count],
            tokens=step.tokens,
            positions=inputs["next_positions"][: step.rows],
            samples=self.outputs.device["samples"],
            kept_spans=integers("kept spans", count, 4),
            next_tokens=integers("next tokens", step.rows),
            last_rows=integers("last rows", count),
            chain_spans=integers("chain spans", depth, count, 4),
            chain_tokens=chain[0],
            chain_positions=integers("chain positions", depth, count, step.positions.shape[1]),
        )
        step.run(accept)
        kept = replace(
            step,
            spans=replace(step.spans, table=accept.kept_spans),
            segments=[
                x if x.start is None else x._replace(start=x.start + 1) for x in step.segments
            ],
            tokens=accept.next_tokens,
            positions=accept.positions,
            embeddings=[each._replace(first_row=each.first_row - 1) for each in step.embeddings],
        )
        every = head(kept, model.embed(kept), hidden, model.rope(kept))
        drafted = self.workspace.operand("picked", count, head.width)
        step.run(ops.Gather(x=every.values, rows=accept.last_rows, out=drafted))
        for number in range(depth):
            link = replace(
                step,
                spans=Spans(accept.chain_spans[number], inputs["each"][:count]),
                segments=[Segment(range(count), range(count), 1)],
                tokens=chain[number],
                positions=accept.chain_positions[number],
                embeddings=(),
                prompt_rows=0,
            )
            if number:
                drafted = head(link, model.embed(link), drafted.values, model.rope(link))
            self._sample(
                link, model.logits(link, drafted, drafting=True), chain[number + 1], drafting=True
            )
