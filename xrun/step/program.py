"""The one step, as a list of ops."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.config import MANY_ROWS
from xrun.kernels.layouts.spans import Segment, Spans
from xrun.kernels.runtime.backend import Program, Run
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.memory import Workspace
from xrun.models.step import Step
from xrun.models.vision.image_layout import ImageEmbedding
from xrun.plan.models import Models
from xrun.plan.plan import Plan
from xrun.step.buffers import StepMemory
from xrun.step.drafting import drafting_for
from xrun.step.shapes import StepShape

SCORED_ROWS = 32  # rows that get logits at once when a text is scored


class StepProgram(StepMemory):
    def __init__(self, plan: Plan, models: Models, workspace: Workspace, group: Group) -> None:
        super().__init__(plan, models, workspace, group)
        self.drafting = drafting_for(self, models, plan.speculation)

    def extremes(self) -> list[StepShape]:
        """Between them, these use every kernel and the most of every buffer."""
        slots, chunk, widest, most = (
            self.cache_config.slots,
            self.cache_config.chunk,
            self.widest,
            self.sizes.rows,
        )
        few = self.sizes.widest(2)
        shapes = [
            StepShape(slots - 1, min((slots - 1) * widest, most), ((0, chunk),)),
            StepShape(0, 0, ((0, min(chunk, SCORED_ROWS)),), scoring=True),
            StepShape(0, 0, ((0, min(chunk, SCORED_ROWS)),), logprob_rows=min(chunk, SCORED_ROWS)),
            StepShape(slots, most, logprobs=True),
            StepShape(1, widest),
            StepShape(1, few or widest, widest=few),
            StepShape(1, 1),
        ]
        if self.cache.indexes:  # Only late chunks are sparse.
            shapes.append(StepShape(0, 0, ((self.cache_config.context, chunk),)))
        if joining := min(self.sizes.sampled - most, chunk):
            shapes.append(StepShape(slots - joining, most, ((0, 1),) * joining, logprobs=True))
        if self.drafting:
            shapes += self.drafting.extremes(shapes)
        return list(dict.fromkeys(shapes))

    def usual_shapes(self) -> list[StepShape]:
        """The decode steps that most requests meet, and their drafting. Only these get graphs."""
        sizes, shapes = self.sizes, list[StepShape]()
        # A network's fixed count fills the step, except just before a limit.
        first = -1 if self.drafting and not sizes.adaptive else 0
        for size in sorted(set(map(sizes.bucket, range(1, sizes.slots + 1)))):
            for width in sizes.widths(size)[first:]:
                for longest in (width, size * (width - 1) + 1):
                    shape = StepShape(size, size * width, widest=sizes.widest(longest))
                    shapes += [shape, *self.stages(shape, sizes.drafts, narrow=True)]
        return list(dict.fromkeys(shapes))

    def stages(self, shape: StepShape, depth: int, narrow: bool) -> list[StepShape]:
        """What drafts this many tokens after a step of this shape."""
        return self.drafting.stages(shape, depth, narrow) if self.drafting and depth else []

    def host_programs(self) -> list[Program]:
        """Between them, these use every kernel that the host will."""
        step = self._step(StepShape(1, 1), lambda op: None)
        return [layer.program(step) for layer in self.host.layers] if self.host else []

    def _step(self, shape: StepShape, run: Run, embeddings: Sequence[ImageEmbedding] = ()) -> Step:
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
            histories=self.histories,
            positions=inputs["positions"][:rows],
            embeddings=embeddings if shape.stage == "check" else (),
            prompt_rows=rows - shape.rows,
            placements=self.host.placements if self.host else {},
        )

    def __call__(
        self, shape: StepShape, run: Run, embeddings: Sequence[ImageEmbedding] = ()
    ) -> Tensor | None:
        """Append each span's rows to its sequence, and sample. Gives this rank's logits."""
        step, inputs = self._step(shape, run, embeddings), self.inputs.device
        if self.drafting and shape.stage != "check":
            return self.drafting(shape, step)
        spans, step = len(step.spans), self.drafting.tapped(step) if self.drafting else step
        hidden = picked = self.model(step)
        if shape.scoring:
            return self.model.logits(step, hidden)
        self._compute_prompt_logprobs(step, hidden.values, shape.logprob_rows)
        last, count = step, shape.rows + len(shape.chunks)
        if shape.chunks:
            own = Spans(inputs["sampled_spans"][:spans], inputs["sampled_owners"][:count])
            last = replace(step, spans=own, tokens=inputs["sampled_tokens"][:count], prompt_rows=0)
            picked = self.workspace.operand("picked", count, hidden.values.shape[1])
            run(ops.Gather(x=hidden.values, rows=inputs["sampled_rows"][:count], out=picked))
        logits, samples = self.model.logits(last, picked), self.outputs.device["samples"]
        self.sample(last, logits, samples)
        if shape.logprobs:
            self.compute_logprobs(
                step, logits, samples, inputs["logprobs"], self.top.device["logits"]
            )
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

    def _compute_prompt_logprobs(self, step: Step, hidden: Tensor, count: int) -> None:
        """A few rows at a time, since a chunk's logits would take gigabytes."""
        for first in range(0, count, SCORED_ROWS):
            rows, tokens, wanted, out = (
                each[first : min(first + SCORED_ROWS, count)]
                for each in self.prompt_logprobs.device.values()
            )
            picked = self.workspace.operand("picked", len(rows), hidden.shape[1])
            step.run(ops.Gather(x=hidden, rows=rows, out=picked))
            logits = self.model.logits(replace(step, prompt_rows=0), picked)
            self.compute_logprobs(step, logits, tokens, wanted, out)
