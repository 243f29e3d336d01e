"""The one step, as a list of ops, with the buffers that it reads and writes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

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
from xrun.models.cache import Cache
from xrun.models.decoder import Decoder
from xrun.models.images import ImageEmbedding
from xrun.models.step import Step
from xrun.plan.drafting import drafting_for
from xrun.plan.models import Models
from xrun.plan.plan import Plan
from xrun.plan.step_sizes import StepShape

SCORED_ROWS = 32  # rows that get logits at once when a text is scored


class StepProgram:
    def __init__(self, plan: Plan, models: Models, workspace: Workspace, group: Group) -> None:
        self.model, self.geometry, self.sizes = models.target, plan.geometry, plan.step_sizes
        self.workspace, self.group = workspace, group
        model, geometry = self.model, self.geometry
        slots, self.widest = geometry.slots, geometry.drafts + 1
        sampled, rows = self.sizes.rows, self.sizes.rows + geometry.chunk
        self.arena = Arena(workspace.device)
        unsaved = models.drafter.mixers if models.drafter else ()
        self.cache = Cache(model.mixers, geometry, self.arena, unsaved)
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
                "candidates": (sampled,),  # the same, for a drafter
            },
        )
        self.inputs.host["each"][:] = range(slots)
        self.outputs = StepBuffers(
            workspace.device, {"samples": (sampled,), "drafts": (slots * self.widest,)}
        )
        found = (group.size, logprobs.WIDTH)
        self.top = StepBuffers(workspace.device, {"logits": (sampled, *found)})
        # Apart from the others, since few steps have to send them.
        self.explaining = StepBuffers(
            workspace.device,
            dict.fromkeys(("rows", "tokens", "logprobs"), (geometry.chunk,))
            | {"logits": (geometry.chunk, *found)},
        )
        self.drafting = drafting_for(self, models, plan.speculation)

    def extremes(self) -> list[StepShape]:
        """Between them, these use every kernel and the most of every buffer."""
        slots, chunk, widest, most = (
            self.geometry.slots,
            self.geometry.chunk,
            self.widest,
            self.sizes.rows,
        )
        few = self.sizes.widest(2)
        shapes = [
            StepShape(slots - 1, min((slots - 1) * widest, most - 1), ((0, chunk),)),
            StepShape(0, 0, ((0, min(chunk, SCORED_ROWS)),), scoring=True),
            StepShape(0, 0, ((0, min(chunk, SCORED_ROWS)),), explained=min(chunk, SCORED_ROWS)),
            StepShape(slots, most, logprobs=True),
            StepShape(1, widest),
            StepShape(1, few or widest, widest=few),
            StepShape(1, 1),
        ]
        if self.drafting:
            shapes += self.drafting.extremes(shapes)
        return list(dict.fromkeys(shapes))

    def stages(self, shape: StepShape, depth: int, narrow: bool) -> list[StepShape]:
        """What drafts this many tokens after a step of this shape."""
        return self.drafting.stages(shape, depth, narrow) if self.drafting and depth else []

    def step(self, shape: StepShape, run: Run, embeddings: Sequence[ImageEmbedding] = ()) -> Step:
        inputs, segments = self.inputs.device, self._segments(shape)
        spans, rows = segments[-1].spans.stop, segments[-1].rows.stop
        return Step(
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

    def __call__(
        self, shape: StepShape, run: Run, embeddings: Sequence[ImageEmbedding] = ()
    ) -> Tensor | None:
        """Append each span's rows to its sequence, and sample. Gives this rank's logits."""
        step, inputs = self.step(shape, run, embeddings), self.inputs.device
        if self.drafting and shape.stage != "check":
            return self.drafting(shape, step)
        spans, step = len(step.spans), self.drafting.tapped(step) if self.drafting else step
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
        self.sample(last, logits, samples)
        if shape.logprobs:
            self.explain(step, logits, samples, inputs["logprobs"], self.top.device["logits"])
        if self.drafting:
            self.drafting.observe(step, hidden.values)
        return logits

    def _segments(self, shape: StepShape) -> list[Segment]:
        """Those that decode; then each long chunk alone, and short ones together."""
        span, row, segments = shape.decoding, shape.rows, []
        if span:
            widest = 1 if row == span else shape.widest or self.widest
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
            self.explain(step, logits, tokens, wanted, out)

    def explain(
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

    def sample(
        self, step: Step, logits: Tensor, out: Tensor, drafter: Decoder | None = None
    ) -> None:
        """`drafter` is the model whose head gave the logits, if they are for drafts."""
        model = drafter or self.model
        split = Split(self.group, model.own_tokens.start, self.inputs.host["filters"])
        step.run(
            ops.Sample(
                logits=logits,
                vocabulary=max(model.vocabulary, self.model.vocabulary),
                spans=step.spans,
                tokens=step.tokens,
                settings=self.settings,
                biases=self.biases,
                histories=self.histories,
                samples=out,
                masked=None if drafter else self.inputs.device["masked"],
                masks=self.masks,
                split=split if self.group.size > 1 else None,
            )
        )
