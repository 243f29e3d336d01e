"""Writes a batch into the step's input buffers, and reads the results from its output buffers."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xrun.engine.batch import Batch, Span, Start, Timing
from xrun.kernels.ops.sample import encode_biases, encode_settings, filters_of
from xrun.kernels.runtime.buffers import StepBuffers
from xrun.kernels.selfcheck.timing import KernelTime
from xrun.step.program import StepProgram
from xrun.step.shapes import StepShape

# A request's raw log-probability rows, which `read_logprobs` decodes, and its top-token count.
TopLogits = tuple[NDArray[np.float32], int]


class Output(NamedTuple):
    samples: Sequence[Sequence[int]] = ()  # the sampled tokens of each span in the batch
    # For each span: the draft network's new drafts, which follow its last accepted token.
    drafts: Sequence[Sequence[int]] = ()
    logprobs: Mapping[int, TopLogits] = {}  # keyed by request id
    prompt_logprobs: Mapping[int, TopLogits] = {}  # keyed by request id
    logits: Tensor | None = None  # on the host, for a `logits_only` batch
    times: Sequence[KernelTime] = ()  # each kernel's time, if `Batch.profile` was set
    timing: Timing = Timing()


class StepIO:
    def __init__(self, program: StepProgram) -> None:
        self._program, self._inputs = program, program.inputs.host
        # For each batch slot: whether it uses top-k, and whether it uses top-p.
        self._filters = np.zeros((program.limits.slots, 2), bool)

    def start(self, start: Start) -> None:
        program, slot, request = self._program, start.slot, start.request
        banned = request.stop_ids if request.min_tokens else frozenset()
        biases = encode_biases(request.logit_bias, banned, len(request.prompt) + request.min_tokens)
        settings = encode_settings(request.sampling, len(request.prompt), start.seed)
        program.biases[slot, : len(biases)] = torch.from_numpy(biases)
        program.settings[slot] = torch.from_numpy(settings)
        program.histories[slot, : len(start.tokens)] = torch.tensor(start.tokens)
        self._filters[slot] = filters_of(settings)

    def send(self, batch: Batch, padded: bool) -> StepShape:
        """Write the batch to the input buffers. `padded` rounds its shape up for graph replay."""
        inputs, spans, shape = self._inputs, batch.spans, self._shape(batch, padded)
        counts = [len(span.tokens) for span in spans]
        *firsts, rows = accumulate(counts, initial=0)
        count, table = len(spans), inputs["spans"]
        table[count : shape.decoding] = 0
        table[:count].T[:] = [x.slot for x in spans], [x.start for x in spans], counts, firsts
        inputs["tokens"][:rows] = [token for span in spans for token in span.tokens]
        inputs["owners"][:rows] = inputs["each"][:count].repeat(counts)
        inputs["owners"][rows : shape.rows] = 0
        positions: list[int] = []
        for span in spans:
            first = span.start + span.rope_offset
            positions += range(first, first + len(span.tokens))
        inputs["positions"][:rows].T[:] = positions
        edges = _sample_edges(batch)
        if self._program.drafting:
            limits = batch.drafting.limits
            inputs["next_positions"][:rows] = inputs["positions"][:rows] + 1
            inputs["drafting"][: shape.decoding] = 0
            inputs["drafting"][:count] = [
                (end - first - 1, end - 1, span.next_token, limits.get(span.slot, 0))
                for span, (first, end) in zip(spans, pairwise(edges), strict=True)
            ]
        if batch.chunks:
            self._send_chunks(batch.chunks, shape)
        if shape.logprob_rows:
            self._send_prompt_logprobs(batch.chunks, firsts[len(batch.decoding) :])
        self._send_sampling(spans, edges)
        self._program.inputs.send()
        return shape

    def receive(self, batch: Batch, shape: StepShape, timing: Timing) -> Output:
        program, spans, edges = self._program, batch.spans, _sample_edges(batch)
        program.outputs.receive()
        sampled = program.outputs.host["samples"][: edges[-1]].tolist()
        samples = [sampled[first:end] for first, end in pairwise(edges)]
        drafts: list[list[int]] = [[]] * len(spans)
        if program.drafting and batch.drafting.depth:
            stride = program.drafting.stride(shape.decoding + len(shape.chunks))
            table = program.outputs.host["drafts"][: len(spans) * stride].reshape(-1, stride)
            rows = table[:, : min(batch.drafting.depth, stride - 1)].tolist()
            ordered = batch.drafting.limits
            drafts = [row if x.slot in ordered else [] for row, x in zip(rows, spans, strict=True)]
        logprobs, prompt_logprobs = {}, {}
        if shape.logprobs:
            top = _top_logits(program.top, edges[-1])
            for span, first in zip(spans, edges, strict=False):
                if span.sampled and span.sampled.logprobs is not None:
                    logprobs[span.request_id] = top[first:], span.sampled.logprobs
        if shape.logprob_rows:
            top = _top_logits(program.prompt_logprobs, shape.logprob_rows)
            for span in batch.chunks:
                if span.prompt_logprobs:
                    rows, wanted = span.prompt_logprobs
                    prompt_logprobs[span.request_id] = top[: len(rows)], wanted
                    top = top[len(rows) :]
        return Output(samples, drafts, logprobs, prompt_logprobs, timing=timing)

    def _shape(self, batch: Batch, padded: bool) -> StepShape:
        counts, limits = [len(span.tokens) for span in batch.decoding], self._program.limits
        spans, rows, widest = len(counts), sum(counts), limits.widest(max(counts, default=1))
        if padded:
            spans, width = limits.padded(spans, rows)
            rows = spans * width
        chunks = tuple((span.start, len(span.tokens)) for span in batch.chunks)
        logprobs = any(x.sampled.logprobs is not None for x in batch.spans if x.sampled)
        logprob_rows = sum(len(x.prompt_logprobs[0]) for x in batch.chunks if x.prompt_logprobs)
        return StepShape(spans, rows, chunks, logprobs, batch.logits_only, logprob_rows, widest)

    def _send_chunks(self, chunks: Sequence[Span], shape: StepShape) -> None:
        inputs, sampled = self._inputs, list(range(shape.rows))
        inputs["sampled_spans"][: shape.decoding] = inputs["spans"][: shape.decoding]
        for index, span in enumerate(chunks, shape.decoding):
            _, start, count, first = inputs["spans"][index].tolist()
            inputs["sampled_spans"][index] = span.slot, start + count - 1, 1, len(sampled)
            sampled.append(first + count - 1)
            if span.images:
                inputs["positions"][first : first + count] = span.images.positions[:-1]
                inputs["next_positions"][first : first + count] = span.images.positions[1:]
        inputs["sampled_rows"][: len(sampled)] = sampled
        inputs["sampled_owners"][: len(sampled)] = inputs["owners"][sampled]
        inputs["sampled_tokens"][: len(sampled)] = inputs["tokens"][sampled]

    def _send_prompt_logprobs(self, chunks: Sequence[Span], firsts: Sequence[int]) -> None:
        buffers, entries = self._program.prompt_logprobs, []
        for span, first in zip(chunks, firsts, strict=True):
            rows, wanted = span.prompt_logprobs or ((), 0)
            next_tokens = [*span.tokens[1:], span.next_token]
            entries += [(first + row, next_tokens[row], wanted) for row in rows]
        for name, column in zip(("rows", "tokens", "logprobs"), np.array(entries).T, strict=True):
            buffers.host[name][: len(entries)] = column
        buffers.send()

    def _send_sampling(self, spans: Sequence[Span], edges: list[int]) -> None:
        inputs = self._inputs
        inputs["masked"][:], inputs["greedy"][:], inputs["logprobs"][:] = 0, 0, -1
        for index, span in enumerate(spans):
            if span.sampled is None:
                continue
            logprobs, masks, greedy = span.sampled
            rows = slice(edges[index], edges[index + 1])
            if logprobs is not None:
                inputs["logprobs"][rows] = logprobs
            if greedy:
                inputs["greedy"][rows] = greedy
            for row, mask in enumerate(masks, rows.start):
                if mask is not None:
                    inputs["masked"][row] = 1
                    self._program.masks[row] = torch.from_numpy(mask)
        if self._program.group.size > 1:
            inputs["filters"][:] = self._filters[[span.slot for span in spans]].any(0)


def _sample_edges(batch: Batch) -> list[int]:
    """Return each span's start offset in the buffer of sampled tokens, followed by the total."""
    counts = [len(span.tokens) for span in batch.decoding] + [1] * len(batch.chunks)
    return list(accumulate(counts, initial=0))


def _top_logits(buffers: StepBuffers, rows: int) -> NDArray[np.float32]:
    buffers.receive()
    return buffers.host["logits"][:rows].view(np.float32).copy()
