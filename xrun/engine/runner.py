"""The device's side of the loop. It holds the model, and runs the batches that it is given."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.checkpoint import Checkpoint
from xrun.engine.batch import (
    Assign,
    Batch,
    Command,
    CopyPage,
    CopySnapshot,
    RecordSteps,
    RestorePages,
    Snapshot,
    Span,
    SpillPages,
    Start,
    Timing,
)
from xrun.engine.kv_cache.host_pool import HostPool
from xrun.engine.recorded_steps import RecordedSteps
from xrun.engine.request import Image
from xrun.errors import RunError
from xrun.kernels import xpu
from xrun.kernels.config import config_for
from xrun.kernels.op import Op
from xrun.kernels.ops.sample import encode_biases, encode_settings, filters_of
from xrun.kernels.runtime.backend import Backend, Run, TorchBackend
from xrun.kernels.runtime.buffers import StepBuffers
from xrun.kernels.runtime.group import Group
from xrun.kernels.runtime.ipex import fused_ops
from xrun.kernels.runtime.memory import CPU, Workspace
from xrun.kernels.runtime.opening import open_queue, select_device
from xrun.kernels.runtime.sycl_backend import SyclBackend
from xrun.kernels.selfcheck.timing import KernelTime, profile
from xrun.models.vision.image_layout import ImageEmbedding
from xrun.plan import Plan
from xrun.plan.models import build_models
from xrun.plan.plan import Offloading
from xrun.progress import Progress
from xrun.step.program import StepProgram
from xrun.step.shapes import StepShape

_SHORT_STEP = 16  # rows
_GPU_OPS_A_WAIT = 32


class Output(NamedTuple):
    """Lists have an entry for each span."""

    samples: list[list[int]]
    drafts: list[list[int]]  # a network's, after the last row that was right
    top_logits: NDArray[np.float32] | None = None  # for each sample, if any span wants them
    prompt_top_logits: NDArray[np.float32] | None = None  # for each of the logprob rows
    logits: Tensor | None = None  # of a batch that is scored, on the host
    times: Sequence[KernelTime] = ()  # of one that is profiled
    timing: Timing = Timing()


class _StoppedError(RunError):
    """Unwinds a vision tower or a long step that nobody waits for."""


def open_backend(plan: Plan, device: torch.device) -> Backend:
    workspace = Workspace(select_device(device), plan.rounds_activations, plan.dtype)
    if plan.backend == "torch":
        return TorchBackend(workspace, fused_ops(workspace.device))
    return SyclBackend(open_queue(device), plan.kernel_config, workspace)


def _open_host_backend(plan: Plan, workspace: Workspace) -> Backend:
    if plan.backend == "torch":
        return TorchBackend(workspace)
    return SyclBackend(open_queue(CPU, for_host=True), config_for(CPU), workspace)


def _top_logits(buffers: StepBuffers, rows: int) -> NDArray[np.float32]:
    buffers.receive()
    return buffers.host["logits"][:rows].view(np.float32).copy()


class Runner:
    def __init__(
        self,
        plan: Plan,
        checkpoint: Checkpoint,
        backend: Backend,
        group: Group,
        progress: Progress,
        drafter: Checkpoint | None = None,
    ) -> None:
        self.plan, self.backend = plan, backend
        models = build_models(plan, checkpoint, drafter, backend.workspace.device, group.rank, CPU)
        self.program = StepProgram(plan, models, backend.workspace, group)
        if host := self.program.host:
            host.card, host.backend = backend, _open_host_backend(plan, host.workspace)
            host.backend.prepare(self.program.host_programs(), progress)
            if isinstance(backend, SyclBackend) and isinstance(host.backend, SyclBackend):
                host.backend.owns, backend.owns = host.holds, lambda tensor: not host.holds(tensor)
        backend.prepare([partial(self.program, x) for x in self.program.extremes()], progress)
        for loader in models.loaders:
            loader.fill(backend, progress)
        self._recorded = RecordedSteps(self.program, backend)
        self._filters = np.zeros((plan.max_num_seqs, 2), bool)
        self._seen: dict[int, Tensor] = {}  # images' tokens, by key
        self.heartbeats = 0  # grows while a long step makes progress
        self._host = HostPool(self.program.cache, plan.offloading or Offloading())
        if plan.builds_graphs:  # A graph takes memory, which must not run out in an answer.
            if backend.workspace.device.type == "xpu":
                xpu.empty_cache()  # The driver cannot take what torch keeps of the load's scratch.
            self._recorded.record_usual(progress)

    def run(
        self,
        batch: Batch,
        launching: Callable[[], object] = lambda: None,
        stopped: Callable[[], bool] = lambda: False,
    ) -> Output:
        """`launching` is called once the host's work is done. A long step heeds `stopped`."""
        for command in batch.commands:
            self._apply(command)
        if not (batch.decoding or batch.chunks):
            return Output([], [])
        catching_up = self._catch_up(batch, launching, stopped)
        shape = self._shape(batch)
        edges, embeddings = self._send(batch, shape)
        shapes = [shape, *self.program.stages(shape, batch.depth, batch.narrow)]
        programs = [partial(self.program, x, embeddings=embeddings) for x in shapes]
        if batch.chunks or self.plan.enforce_eager:
            run = self._eagerly(shape, stopped)
            check, *stages = list[Callable[[], Any]](partial(x, run) for x in programs)
        else:
            check, *stages = map(self._recorded.get, shapes)
        launching()
        logits, checking = self._timed([check])
        if batch.scoring:
            model, group = self.program.model, self.program.group
            whole = group.join_columns(logits, model.own_tokens.start, model.vocabulary)
            return Output([[]], [[]], logits=whole.to("cpu", copy=True))
        timing = Timing(checking, catching_up, self._timed(stages)[1] if stages else 0.0)
        output = self._receive(batch, shape, edges)._replace(timing=timing)
        if batch.profile:
            assert isinstance(self.backend, SyclBackend), "Only SYCL kernels can be profiled."
            work = [item for program in programs for item in self.backend.trace(program)]
            repeats = 1 if batch.chunks else 5
            return output._replace(times=profile(self.backend, work, repeats, self._heartbeat))
        return output

    def _eagerly(self, shape: StepShape, stopped: Callable[[], bool]) -> Run:
        long = sum(count for _, count in shape.chunks) > _SHORT_STEP
        return partial(self._run_beating, stopped) if long else self.backend.run

    def _timed(self, stages: Sequence[Callable[[], Any]]) -> tuple[Any, float]:
        """The last one's result, and the seconds of all."""
        started = perf_counter()
        try:
            results = [stage() for stage in stages]
        finally:
            self.backend.wait()
        return results[-1], perf_counter() - started

    def _catch_up(
        self, batch: Batch, launching: Callable[[], object], stopped: Callable[[], bool]
    ) -> float:
        """Have the draft model read what it missed while it rested. Gives the seconds."""
        seconds = 0.0
        for chunks in batch.unread_chunks(self.plan.max_num_batched_tokens):
            shape = self._shape(reading := Batch([], chunks=chunks))._replace(stage="catch up")
            self._send(reading, shape)
            launching()
            seconds += self._timed([partial(self.program, shape, self._eagerly(shape, stopped))])[1]
        return seconds

    def encode_images(self, images: Sequence[Image], stopped: Callable[[], bool]) -> bool:
        """Have the tokens of these images and of no others at hand, unless stopped on the way."""
        tower, keys = self.program.model.tower, {image.key for image in images}
        assert tower, "Only rank 0 has a tower."
        self._seen = {key: tokens for key, tokens in self._seen.items() if key in keys}

        def heartbeat() -> None:
            self.backend.wait()
            self._heartbeat()
            if stopped():
                raise _StoppedError("The step was stopped.")

        try:
            for image in images:
                if image.key not in self._seen:
                    pixels = torch.from_numpy(np.require(image.pixels, np.float32, ["C", "W"]))
                    self._seen[image.key] = tower(pixels, image.grid, heartbeat)
        except _StoppedError:
            return False
        return True

    def _apply(self, command: Command) -> None:
        program, cache = self.program, self.program.cache
        match command:
            case Start(slot, tokens, prompt_length, sampling, seed, bias, stop_ids, least):
                held = stop_ids if least else frozenset()
                biases = encode_biases(bias, held, prompt_length + least)
                program.biases[slot, : len(biases)] = torch.from_numpy(biases)
                settings = encode_settings(sampling, prompt_length, seed)
                program.histories[slot, : len(tokens)] = torch.tensor(tokens)
                program.settings[slot] = torch.from_numpy(settings)
                self._filters[slot] = filters_of(settings)
            case Assign(slot, first, pages, windowed):
                cache.tables[windowed][slot, first : first + len(pages)] = torch.tensor(pages)
            case CopyPage(source, target, windowed):
                cache.copy_page(source, target, windowed)
            case Snapshot(slot, length, number, restore):
                (cache.restore if restore else cache.save)(slot, length, self._snapshot(number))
                self._heartbeat()
            case CopySnapshot(source, target):
                for old, new in zip(self._snapshot(source), self._snapshot(target), strict=True):
                    new.copy_(old)
                self._heartbeat()
            case SpillPages(pages, places, windowed):
                self._host.pages[windowed].spill(pages, places, self._heartbeat)
            case RestorePages(pages, places, windowed):
                self._host.pages[windowed].restore(pages, places, self._heartbeat)
            case RecordSteps() if not self.plan.enforce_eager:
                for shape in program.usual_shapes():
                    self._recorded.get(shape)
                    self._heartbeat()

    def _snapshot(self, number: int) -> list[Tensor]:
        cache = self.program.cache
        if number < cache.cache_config.snapshots:
            return [ring.saved[number] for ring in cache.recurrent_states]
        return self._host.snapshot(number - cache.cache_config.snapshots)

    def _shape(self, batch: Batch) -> StepShape:
        counts, sizes = [len(span.tokens) for span in batch.decoding], self.program.sizes
        spans, rows, widest = len(counts), sum(counts), sizes.widest(max(counts, default=1))
        if not (batch.chunks or self.plan.enforce_eager):
            spans, width = sizes.padded(spans, rows)
            rows = spans * width
        chunks = tuple((span.start, len(span.tokens)) for span in batch.chunks)
        logprobs = bool({span.logprobs for span in (*batch.decoding, *batch.chunks)} - {None})
        logprob_rows = sum(len(span.logprob_rows) for span in batch.chunks)
        return StepShape(spans, rows, chunks, logprobs, batch.scoring, logprob_rows, widest)

    def _send(self, batch: Batch, shape: StepShape) -> tuple[list[int], list[ImageEmbedding]]:
        """Fill the step's inputs. Gives the edges between spans' samples, and the images."""
        inputs, spans = self.program.inputs.host, (*batch.decoding, *batch.chunks)
        counts = [len(span.tokens) for span in spans]
        *firsts, rows = accumulate(counts, initial=0)
        count, decoding = len(spans), len(batch.decoding)
        table = inputs["spans"]
        table[count : shape.decoding] = 0
        table[:count].T[:] = [x.slot for x in spans], [x.start for x in spans], counts, firsts
        inputs["tokens"][:rows] = [token for span in spans for token in span.tokens]
        inputs["owners"][:rows] = inputs["each"][:count].repeat(counts)
        inputs["owners"][rows : shape.rows] = 0
        starts = [span.start + span.offset for span in spans]
        positions = [
            x for at, size in zip(starts, counts, strict=True) for x in range(at, at + size)
        ]
        # Where each span's samples start, and where the last one's end.
        edges = list(accumulate(counts[:decoding] + [1] * len(batch.chunks), initial=0))
        inputs["positions"][:rows].T[:] = positions
        if self.program.drafting:
            inputs["next_positions"][:rows] = inputs["positions"][:rows] + 1
            inputs["drafting"][: shape.decoding] = 0
            inputs["drafting"][:count] = [
                (end - first - 1, end - 1, span.following, span.limit)
                for span, (first, end) in zip(spans, pairwise(edges), strict=True)
            ]
        embeddings = self._send_chunks(batch.chunks, shape) if batch.chunks else []
        if shape.logprob_rows:
            self._send_logprob_rows(batch.chunks, firsts[decoding:])
        self._send_sampling(spans, edges)
        self.program.inputs.send()
        return edges, embeddings

    def _send_chunks(self, chunks: Sequence[Span], shape: StepShape) -> list[ImageEmbedding]:
        inputs, embeddings, sampled = self.program.inputs.host, [], list(range(shape.rows))
        inputs["sampled_spans"][: shape.decoding] = inputs["spans"][: shape.decoding]
        holds = self.program.model.tower is not None
        for index, span in enumerate(chunks, shape.decoding):
            _, start, count, first = inputs["spans"][index].tolist()
            inputs["sampled_spans"][index] = span.slot, start + count - 1, 1, len(sampled)
            sampled.append((rows := range(first, first + count))[-1])
            if span.positions is not None:
                inputs["positions"][first : rows.stop] = span.positions[:-1]
                inputs["next_positions"][first : rows.stop] = span.positions[1:]
            for top, size, key in span.images:
                values = self._seen[key] if holds else None
                embeddings.append(ImageEmbedding(first + top, size, values, rows))
        inputs["sampled_rows"][: len(sampled)] = sampled
        for name in ("owners", "tokens"):
            inputs[f"sampled_{name}"][: len(sampled)] = inputs[name][sampled]
        return embeddings

    def _send_logprob_rows(self, chunks: Sequence[Span], firsts: Sequence[int]) -> None:
        rows = [
            (first + at, following[at], span.prompt_logprobs)
            for span, first in zip(chunks, firsts, strict=True)
            for following in [[*span.tokens[1:], span.following]]
            for at in span.logprob_rows
        ]
        for name, column in zip(("rows", "tokens", "logprobs"), np.array(rows).T, strict=True):
            self.program.prompt_logprobs.host[name][: len(rows)] = column
        self.program.prompt_logprobs.send()

    def _send_sampling(self, spans: Sequence[Span], edges: list[int]) -> None:
        inputs = self.program.inputs.host
        inputs["masked"][:], inputs["greedy"][:], inputs["logprobs"][:] = 0, 0, -1
        for index, span in enumerate(spans):
            if span.logprobs is not None:
                inputs["logprobs"][edges[index] : edges[index + 1]] = span.logprobs
            if span.quoting:
                inputs["greedy"][edges[index] : edges[index + 1]] = span.quoting
            for row, mask in enumerate(span.masks, edges[index]) if span.masks else ():
                if mask is not None:
                    inputs["masked"][row] = 1
                    self.program.masks[row] = torch.from_numpy(mask)
        if self.program.group.size > 1:
            inputs["filters"][:] = self._filters[[span.slot for span in spans]].any(0)

    def _receive(self, batch: Batch, shape: StepShape, edges: list[int]) -> Output:
        program, count = self.program, edges[-1]
        program.outputs.receive()
        samples = program.outputs.host["samples"][:count].tolist()
        drafts: list[list[int]] = [[]] * (len(edges) - 1)
        if program.drafting and batch.depth:
            stride = program.drafting.stride(shape.decoding + len(shape.chunks))
            table = program.outputs.host["drafts"][: len(drafts) * stride].reshape(-1, stride)
            rows = table[:, : min(batch.depth, stride - 1)].tolist()
            spans = (*batch.decoding, *batch.chunks)
            drafts = [row if span.limit else [] for row, span in zip(rows, spans, strict=True)]
        return Output(
            [samples[first:end] for first, end in pairwise(edges)],
            drafts,
            _top_logits(program.top, count) if shape.logprobs else None,
            _top_logits(program.prompt_logprobs, shape.logprob_rows)
            if shape.logprob_rows
            else None,
        )

    def _heartbeat(self) -> None:
        self.heartbeats += 1

    def _run_beating(self, stopped: Callable[[], bool], op: Op) -> None:
        """Waiting now and then shows the watchdog that a long step is alive."""
        if stopped():
            raise _StoppedError("The step was stopped.")
        self.backend.run(op)
        self._heartbeat()
        if self.backend.workspace.device.type == "cpu" or self.heartbeats % _GPU_OPS_A_WAIT == 0:
            self.backend.wait()
