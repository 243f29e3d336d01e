"""Whole steps as lists of ops, with the buffers that they read and write."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.backend import Program, Run
from xrun.kernels.buffers import StepBuffers
from xrun.kernels.group import Group
from xrun.kernels.memory import Arena, Workspace
from xrun.kernels.operand import divide_up, round_up
from xrun.kernels.ops.sample import SETTINGS_WORDS, Split
from xrun.kernels.spans import Spans
from xrun.models.cache import Cache, CacheConfig
from xrun.models.decoder import Decoder
from xrun.models.images import ImageEmbedding
from xrun.models.step import Step

SCORED_ROWS = 32  # rows that get logits at once when a text is scored


class Programs:
    def __init__(
        self, model: Decoder, geometry: CacheConfig, workspace: Workspace, group: Group
    ) -> None:
        self.model, self.geometry, self.workspace, self.group = model, geometry, workspace, group
        slots, self.widest = geometry.slots, geometry.drafts + 1
        self.arena = Arena(workspace.device)
        self.cache = Cache(model.mixers, geometry, self.arena)
        self.settings = self.arena((slots, SETTINGS_WORDS), torch.int32)
        self.histories = self.arena((slots, geometry.context), torch.int32)
        self.masks = self.arena((slots * self.widest, divide_up(model.vocabulary, 32)), torch.int32)
        self.scored_rows = min(SCORED_ROWS, geometry.chunk)
        rows = max(geometry.chunk, slots * self.widest)
        self.inputs = StepBuffers(
            workspace.device,
            {
                "spans": (slots, 3),
                "limits": (slots,),  # the length that each sequence has pages for
                "last_span": (1, 3),  # a prefill chunk's last row
                "following": (1,),  # the prompt's token after that row, or -1
                "filters": (2,),  # whether any row uses top-k; top-p
                "masked": (slots * self.widest,),  # whether a sampled row has a mask
                "tokens": (rows,),
                "positions": (rows, model.axes),
                "next_positions": (rows, model.axes),  # of the token after each row
            },
        )
        # The chain is each sequence's newest token, then its drafts.
        self.outputs = StepBuffers(
            workspace.device, {"samples": (slots * self.widest,), "chain": (self.widest, slots)}
        )

    def extremes(self) -> list[Program]:
        """Between them, these use every kernel and the most of every buffer."""
        return [
            partial(self.prefill, self.geometry.chunk),
            partial(self.score, self.scored_rows),
            partial(self.prefill, min(self.geometry.chunk, 2)),
            *(
                partial(self.decode, sequences, width)
                for sequences in dict.fromkeys([self.geometry.slots, 1])
                for width in dict.fromkeys([self.widest, 1])
            ),
        ]

    def prefill(self, rows: int, run: Run, embeddings: Sequence[ImageEmbedding] = ()) -> None:
        """Append a chunk to one sequence, and sample after its last row."""
        step = self._step(run, 1, rows, embeddings)
        spans = self.inputs.host["spans"]
        step = replace(step, spans=replace(step.spans, on_host=lambda: int(spans[0, 1])))
        hidden = self.model(step)
        last = replace(
            step, spans=Spans(self.inputs.device["last_span"], 1), tokens=step.tokens[rows - 1 :]
        )
        logits = self.model.logits(last, hidden.narrow(rows - 1, 1))
        self._sample(last, logits, self.outputs.device["samples"])
        self._draft(step, hidden.values, self.inputs.device["following"])

    def decode(self, sequences: int, width: int, run: Run) -> None:
        """Append each sequence's newest token and its drafts, and sample after each."""
        step = self._step(run, sequences, width)
        hidden = self.model(step)
        self._sample(step, self.model.logits(step, hidden), self.outputs.device["samples"])
        self._draft(step, hidden.values, None)

    def score(self, rows: int, run: Run, embeddings: Sequence[ImageEmbedding] = ()) -> Tensor:
        """Append a chunk to one sequence, and give this rank's logits after each row."""
        step = self._step(run, 1, rows, embeddings)
        return self.model.logits(step, self.model(step))

    def last_logits(self, rows: int) -> Tensor:
        """This rank's, for the rows that the last step sampled."""
        count = len(self.model.own_tokens)
        return self.workspace.take("logits", rows, round_up(count))[:, :count]

    def _step(
        self, run: Run, sequences: int, rows: int, embeddings: Sequence[ImageEmbedding] = ()
    ) -> Step:
        inputs = self.inputs.device
        return Step(
            run=run,
            workspace=self.workspace,
            group=self.group,
            cache=self.cache,
            spans=Spans(inputs["spans"][:sequences], rows),
            tokens=inputs["tokens"][: sequences * rows],
            positions=inputs["positions"][: sequences * rows],
            embeddings=embeddings,
        )

    def _sample(self, step: Step, logits: Tensor, out: Tensor, drafting: bool = False) -> None:
        split = Split(self.group, self.model.own_tokens.start, self.inputs.host["filters"])
        step.run(
            ops.Sample(
                logits=logits,
                vocabulary=self.model.vocabulary,
                spans=step.spans,
                tokens=step.tokens,
                settings=self.settings,
                histories=self.histories,
                samples=out,
                masked=None if drafting else self.inputs.device["masked"],
                masks=self.masks,
                split=split if self.group.size > 1 else None,
            )
        )

    def _draft(self, step: Step, hidden: Tensor, following: Tensor | None) -> None:
        """Run the MTP head over the rows that were kept, then on its own drafts."""
        model, head = self.model, self.model.mtp
        if head is None:
            return
        sequences, depth = step.spans.sequences, self.geometry.drafts
        chain = self.outputs.device["chain"][:, :sequences]
        integers = partial(self.workspace.take, dtype=torch.int32)
        accept = ops.Accept(
            spans=step.spans,
            tokens=step.tokens,
            positions=self.inputs.device["next_positions"][: step.rows],
            samples=self.outputs.device["samples"],
            following=following,
            limits=self.inputs.device["limits"],
            kept_spans=integers("kept spans", sequences, 3),
            next_tokens=integers("next tokens", step.rows),
            last_rows=integers("last rows", sequences),
            chain_spans=integers("chain spans", depth, sequences, 3),
            chain_tokens=chain[0],
            chain_positions=integers("chain positions", depth, sequences, step.positions.shape[1]),
        )
        step.run(accept)
        start = step.spans.on_host
        spans = Spans(accept.kept_spans, step.spans.rows, start and (lambda: start() + 1))
        kept = replace(
            step,
            spans=spans,
            tokens=accept.next_tokens,
            positions=accept.positions,
            embeddings=[each._replace(first_row=each.first_row - 1) for each in step.embeddings],
        )
        every = head(kept, model.embed(kept), hidden, model.rope(kept))
        drafted = self.workspace.operand("drafted", sequences, head.width)
        step.run(ops.Gather(x=every.values, rows=accept.last_rows, out=drafted))
        for number in range(depth):
            link = replace(
                step,
                spans=Spans(accept.chain_spans[number], 1),
                tokens=chain[number],
                positions=accept.chain_positions[number],
                embeddings=(),
            )
            if number:
                drafted = head(link, model.embed(link), drafted.values, model.rope(link))
            self._sample(
                link, model.logits(link, drafted, drafting=True), chain[number + 1], drafting=True
            )
