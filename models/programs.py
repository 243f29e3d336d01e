"""Whole steps as lists of ops, with the buffers that they read and write."""

from functools import partial

import torch
from torch import Tensor

from xrun.kernels import ops
from xrun.kernels.backend import Program, Run
from xrun.kernels.mailbox import Mailbox
from xrun.kernels.memory import Arena, Workspace
from xrun.kernels.operand import Operand
from xrun.kernels.ops.sample import SETTINGS_WORDS
from xrun.kernels.spans import Spans
from xrun.models.cache import Cache, Geometry
from xrun.models.decoder import Decoder
from xrun.models.step import Step

SCORED_ROWS = 32  # rows that get logits at once when a text is scored


class Programs:
    def __init__(self, model: Decoder, geometry: Geometry, workspace: Workspace) -> None:
        self.model, self.geometry, self.workspace = model, geometry, workspace
        self.arena = Arena(workspace.device)
        self.cache = Cache(model.mixers, geometry, self.arena)
        self.settings = self.arena((geometry.slots, SETTINGS_WORDS), torch.int32)
        self.histories = self.arena((geometry.slots, geometry.context), torch.int32)
        self.scored_rows = min(SCORED_ROWS, geometry.chunk)
        rows = max(geometry.chunk, geometry.slots)
        self.inputs = Mailbox(
            workspace.device,
            {
                "spans": (geometry.slots, 3),
                "last_span": (1, 3),  # a prefill chunk's last row
                "tokens": (rows,),
                "positions": (rows, 1),
            },
        )
        self.outputs = Mailbox(workspace.device, {"samples": (geometry.slots,)})

    def extremes(self) -> list[Program]:
        """Between them, these use every kernel and the most of every buffer."""
        return [
            partial(self.prefill, self.geometry.chunk),
            partial(self.decode, self.geometry.slots),
            partial(self.score, self.scored_rows),
            partial(self.decode, 1),
        ]

    def prefill(self, rows: int, run: Run) -> None:
        """Append a chunk to one sequence, and sample after its last row."""
        step = self._step(run, 1, rows)
        hidden = self.model(step).narrow(rows - 1, 1)
        last = Spans(self.inputs.device["last_span"], 1)
        self._sample(step, hidden, last, step.tokens[rows - 1 :])

    def decode(self, sequences: int, run: Run) -> None:
        step = self._step(run, sequences, 1)
        self._sample(step, self.model(step), step.spans, step.tokens)

    def score(self, rows: int, run: Run) -> Tensor:
        """Append a chunk to one sequence, and give the logits after each row."""
        step = self._step(run, 1, rows)
        return self.model.logits(step, self.model(step))[:, : self.model.vocabulary]

    def _step(self, run: Run, sequences: int, rows: int) -> Step:
        inputs = self.inputs.device
        return Step(
            run=run,
            workspace=self.workspace,
            cache=self.cache,
            spans=Spans(inputs["spans"][:sequences], rows),
            tokens=inputs["tokens"][: sequences * rows],
            positions=inputs["positions"][: sequences * rows],
        )

    def _sample(self, step: Step, hidden: Operand, spans: Spans, tokens: Tensor) -> None:
        step.run(
            ops.Sample(
                logits=self.model.logits(step, hidden),
                vocabulary=self.model.vocabulary,
                spans=spans,
                tokens=tokens,
                settings=self.settings,
                histories=self.histories,
                samples=self.outputs.device["samples"],
            )
        )
