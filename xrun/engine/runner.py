"""The device's side of the loop. It holds the model, and runs the steps that it is told to."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat, takewhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.checkpoint import Checkpoint
from xrun.engine.logprobs import logprobs_of
from xrun.engine.request import Image, Logprobs
from xrun.kernels.backend import Backend, TorchBackend
from xrun.kernels.group import Group
from xrun.kernels.ipex import fused_ops
from xrun.kernels.memory import Workspace
from xrun.kernels.op import Op
from xrun.kernels.operand import round_up
from xrun.kernels.ops.sample import NOT_FINITE, filters_of
from xrun.kernels.runtime.queue import open_queue
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.runtime.timing import KernelTime, profile
from xrun.kernels.runtime.tuning import tuned_config
from xrun.models.families import build_model
from xrun.models.images import ImageEmbedding
from xrun.plan import Plan
from xrun.plan.program import Programs
from xrun.progress import Progress
from xrun.quant.loader import Loader
from xrun.quant.shard import Shard

_SHORT_STEP = 16  # rows
_GPU_OPS_A_WAIT = 32


class Rows(NamedTuple):
    """Tokens to append to a slot at position `start`."""

    slot: int
    start: int
    tokens: Sequence[int]
    limit: int = 0  # the MTP head drafts up to this length
    masks: Sequence[NDArray[np.int32] | None] = ()  # for the rows that are sampled
    logprobs: int | None = None
    offset: int = 0  # from an index to its rotary position, after images
    positions: NDArray[np.int32] | None = None  # in place of that: [tokens + 1, axes]
    images: Sequence[tuple[int, int, int]] = ()  # the first row, the rows and the key of each


class Sampled(NamedTuple):
    samples: list[int]  # after each row
    drafts: list[int]  # the MTP head's, after the last row that was right
    logprobs: list[Logprobs]  # for each sample up to any that is not finite


class _StoppedError(Exception):
    """Unwinds a vision tower."""


def open_backend(plan: Plan, device: torch.device) -> Backend:
    if device.type == "xpu":
        torch.xpu.set_device(device)
    workspace = Workspace(device, plan.rounds_activations, plan.dtype)
    if plan.backend == "torch":
        return TorchBackend(workspace, fused_ops(device))
    queue = open_queue(device)
    return SyclBackend(queue, tuned_config(queue), workspace)


class Runner:
    def __init__(
        self, plan: Plan, checkpoint: Checkpoint, backend: Backend, group: Group, progress: Progress
    ) -> None:
        self.plan, self.backend = plan, backend
        loader = Loader(
            checkpoint, plan.policy, backend.workspace.device, Shard(group.rank, group.size)
        )
        self.programs = Programs(build_model(loader), plan.geometry, backend.workspace, group)
        backend.prepare(self.programs.extremes(), progress)
        loader.fill(backend, progress)
        self._recorded: dict[tuple[int, int], Callable[[], object]] = {}
        self._filters = np.zeros((plan.max_num_seqs, 2), bool)
        self._seen: dict[int, Tensor] = {}  # images' tokens, by key
        self.heartbeats = 0  # grows while a long step makes progress

    def assign(self, slot: int, pages: Sequence[int]) -> None:
        self.programs.cache.table[slot, : len(pages)] = torch.tensor(pages)

    def configure(self, slot: int, prompt: Sequence[int], settings: NDArray[np.int32]) -> None:
        self.programs.histories[slot, : len(prompt)] = torch.tensor(prompt)
        self.programs.settings[slot] = torch.from_numpy(settings)
        self._filters[slot] = filters_of(settings)

    def copy_page(self, source: int, target: int) -> None:
        self.programs.cache.copy_page(source, target)

    def save(self, slot: int, length: int, snapshot: int) -> None:
        self.programs.cache.save(slot, length, snapshot)

    def restore(self, slot: int, length: int, snapshot: int) -> None:
        self.programs.cache.restore(slot, length, snapshot)

    def encode_images(self, images: Sequence[Image], stopped: Callable[[], bool]) -> bool:
        """Have the tokens of these images and of no others at hand, unless stopped on the way."""
        tower, keys = self.programs.model.tower, {image.key for image in images}
        assert tower, "Only rank 0 has a tower."
        self._seen = {key: tokens for key, tokens in self._seen.items() if key in keys}

        def heartbeat() -> None:
            self.backend.wait()
            self._heartbeat()
            if stopped():
                raise _StoppedError

        try:
            for image in images:
                if image.key not in self._seen:
                    pixels = torch.from_numpy(np.require(image.pixels, np.float32, ["C", "W"]))
                    self._seen[image.key] = tower(pixels, image.grid, heartbeat)
        except _StoppedError:
            return False
        return True

    def prefill(self, rows: Rows, following: int | None) -> Sampled:
        """`following` is the prompt's next token, if it goes on."""
        count = len(rows.tokens)
        self._send_chunk(rows, following)
        run = self._run_beating if count > _SHORT_STEP else self.backend.run
        step = partial(self.programs.prefill, count, run, self._embeddings(rows))
        return self._run(step, [rows], 1)[0]

    def decode(self, batch: Sequence[Rows]) -> list[Sampled]:
        size = len(batch) if self.plan.enforce_eager else self._bucket(len(batch))
        width = max(len(rows.tokens) for rows in batch)
        self._send(batch, size, width)
        return self._run(self._decode_step(size, width), batch, width)

    def record_steps(self) -> None:
        widths = range(1, self.programs.widest + 1)
        for size in set(map(self._bucket, range(1, self.plan.max_num_seqs + 1))):
            # The MTP head always fills the step, except just before a limit.
            for width in widths[-1:] if self.plan.uses_mtp else widths:
                self._decode_step(size, width)
                self._heartbeat()

    def score(self, rows: Rows) -> Tensor:
        """The logits after each token, on the host."""
        self._send([rows], 1, len(rows.tokens))
        try:
            own = self.programs.score(len(rows.tokens), self.backend.run, self._embeddings(rows))
        finally:
            self.backend.wait()
        return self._whole(own).clone()

    def profile(self, batch: Sequence[Rows], prefill: bool) -> list[KernelTime]:
        """Time a step kernel by kernel. Its sequences cannot go on afterwards."""
        assert isinstance(self.backend, SyclBackend), "Only SYCL kernels can be profiled."
        width = max(len(rows.tokens) for rows in batch)
        self._send(batch, len(batch), width)
        program = partial(self.programs.decode, len(batch), width)
        if prefill:
            self._send_chunk(batch[0], None)
            program = partial(self.programs.prefill, width)
        work = self.backend.trace(program)
        return profile(self.backend, work, 1 if prefill else 5, self._heartbeat)

    def _embeddings(self, rows: Rows) -> list[ImageEmbedding]:
        holds = self.programs.model.tower is not None
        return [
            ImageEmbedding(top, size, self._seen[x] if holds else None)
            for top, size, x in rows.images
        ]

    def _heartbeat(self) -> None:
        self.heartbeats += 1

    def _decode_step(self, size: int, width: int) -> Callable[[], object]:
        program = partial(self.programs.decode, size, width)
        if self.plan.enforce_eager:
            return partial(program, self.backend.run)
        if (size, width) not in self._recorded:
            self._recorded[size, width] = self.backend.record(program)
        return self._recorded[size, width]

    def _run_beating(self, op: Op) -> None:
        """Waiting now and then shows the watchdog that a long step is alive."""
        self.backend.run(op)
        self._heartbeat()
        if self.backend.workspace.device.type == "cpu" or self.heartbeats % _GPU_OPS_A_WAIT == 0:
            self.backend.wait()

    def _bucket(self, sequences: int) -> int:
        """Few enough sizes to record each, and close enough that padding costs little."""
        step = 1 if sequences <= 8 else 1 << (sequences - 1).bit_length() - 3
        return min(round_up(sequences, step), self.plan.max_num_seqs)

    def _send_chunk(self, rows: Rows, following: int | None) -> None:
        count, inputs = len(rows.tokens), self.programs.inputs.host
        inputs["last_span"][0] = rows.slot, rows.start + count - 1, 1
        inputs["following"][0] = -1 if following is None else following
        self._send([rows if following is None else rows._replace(limit=0)], 1, count)

    def _send(self, batch: Sequence[Rows], sequences: int, width: int) -> None:
        inputs = self.programs.inputs.host
        spans = inputs["spans"][:sequences]
        tokens = inputs["tokens"][: sequences * width].reshape(sequences, width)
        spans[:], tokens[:], inputs["masked"][:] = 0, 0, 0
        firsts = np.zeros((sequences, 1), np.int32)
        for index, rows in enumerate(batch):
            spans[index] = rows.slot, rows.start, len(rows.tokens)
            inputs["limits"][index], firsts[index] = rows.limit, rows.start + rows.offset
            tokens[index, : len(rows.tokens)] = rows.tokens
            for row, mask in enumerate(rows.masks, index * width):
                if mask is not None:
                    inputs["masked"][row] = 1
                    self.programs.masks[row] = torch.from_numpy(mask)
        if (given := batch[0].positions) is None:
            positions = (firsts + np.arange(width)).reshape(-1, 1)
            following = positions + 1
        else:
            positions, following = given[:-1], given[1:]
        inputs["positions"][: len(positions)] = positions
        inputs["next_positions"][: len(positions)] = following
        inputs["filters"][:] = self._filters[[rows.slot for rows in batch]].any(0)
        self.programs.inputs.send()

    def _run(self, step: Callable[[], object], batch: Sequence[Rows], width: int) -> list[Sampled]:
        sequences = len(batch)
        try:
            step()
        finally:
            self.backend.wait()
        self.programs.outputs.receive()
        outputs = self.programs.outputs.host
        samples = outputs["samples"][: sequences * width].reshape(sequences, width)
        drafts = outputs["chain"][1 : None if self.plan.uses_mtp else 1, :sequences].T
        found = [Sampled(*each, []) for each in zip(samples.tolist(), drafts.tolist(), strict=True)]
        for index, (rows, sampled) in enumerate(zip(batch, found, strict=True)):
            if rows.logprobs is not None:
                own = self.programs.last_logits(sequences * width)[index * width :][:width]
                tokens = takewhile(NOT_FINITE.__ne__, sampled.samples[: len(rows.tokens)])
                counts = repeat(rows.logprobs)
                sampled.logprobs.extend(map(logprobs_of, self._whole(own).numpy(), tokens, counts))
        return found

    def _whole(self, logits: Tensor) -> Tensor:
        """All ranks' logits, on the host."""
        model, group = self.programs.model, self.programs.group
        return group.join_columns(logits, model.own_tokens.start, model.vocabulary).cpu()
