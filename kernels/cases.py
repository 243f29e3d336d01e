"""Small random instances of each op, at awkward sizes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from xrun.kernels import ops
from xrun.kernels.checking import CaseBuilder
from xrun.kernels.config import MANY_ROWS
from xrun.kernels.group import ALONE
from xrun.kernels.operand import divide_up, round_up
from xrun.kernels.ops.logprobs import WIDTH
from xrun.kernels.ops.sample import Split, encode_settings
from xrun.kernels.packed import FLOATS, PANEL, Format, PackedWeight
from xrun.kernels.routing import Routing
from xrun.kernels.source import LANES
from xrun.kernels.spans import Segment
from xrun.sampling import Sampling

Ranges = Sequence[tuple[int, int]]  # each sequence's start and count

DECODING: Ranges = ((0, 1), (31, 1), (9, 0), (32, 1), (260, 1))
CHUNKS: Ranges = ((0, 19), (61, 6), (7, 0), (30, 11))  # 38 rows, with their padding
PROMPT: Ranges = ((45, MANY_ROWS + 3),)
SAMPLINGS = (
    Sampling(temperature=0),
    Sampling(),
    Sampling(temperature=0.7, top_k=5),
    Sampling(temperature=1.5, top_p=0.6),
    Sampling(min_p=0.2),
    Sampling(temperature=2, top_k=40, top_p=0.9, min_p=0.01),
    Sampling(temperature=0, presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.8),
    Sampling(presence_penalty=-2, frequency_penalty=-1, repetition_penalty=0.5),
)


def embed(build: CaseBuilder, format: Format) -> ops.Embed:
    table = build.weight(format, 70, 150)
    tokens = build.integers(0, 130, 23)
    return ops.Embed(table=table, tokens=tokens, out=build.output(23, table.width), first_token=9)


def norm(
    build: CaseBuilder, width: int = 333, rounded: bool = True, update: bool = True
) -> ops.Norm:
    residual = build.padded(3, width)
    build.watch("the residual", lambda: residual)
    return ops.Norm(
        residual=residual,
        update=build.padded(3, width) if update else None,
        weight=build.padded(width),
        out=build.output_operand(3, width, rounded),
        width=width,
        epsilon=0.01,
    )


def matmul(
    build: CaseBuilder,
    format: Format,
    rounded: bool,
    gated: bool,
    rows: int,
    columns: int = 333,
    prefill: bool = True,
) -> ops.Matmul:
    weight = build.weight(format, 6 * PANEL, columns)
    return ops.Matmul(
        weight=weight,
        x=build.input_operand(rows, columns, rounded),
        out=build.output_operand(rows, (3 if gated else 6) * PANEL, rounded and gated),
        bias=build.normal(6 * PANEL) if rows % 2 else None,
        gated=gated,
        prompt_rows=rows * prefill,
    )


def activate(build: CaseBuilder) -> ops.Activate:
    gate, up = build.normal(3, 2, 352).mul_(30).unbind(1)
    return ops.Activate(gate=gate, up=up, out=build.output_operand(3, 352, rounded=True))


def reorder(build: CaseBuilder, routed: bool = False) -> ops.Reorder:
    routing = _routed(build) if routed else None
    return ops.Reorder(
        x=build.normal(38, 64),
        order=build.integers(-1, 50, 5, 352),
        out=build.output_operand(routing.pairs if routing else 38, 352, rounded=not routed),
        routing=routing,
        sources=routing.sources if routing else None,
    )


def route(build: CaseBuilder, normalize: bool = True) -> ops.Route:
    """A rank's 5 of 21 experts. Logits repeat, so ties are decided too."""
    pairs = 38 * 3
    sizes = [(38, 3), (pairs,), (pairs,), (5, 3)]
    places, sources, chosen, runs = (build.integer_output(*size) for size in sizes)
    out = Routing(5, build.output(38, 3), places, sources, chosen, runs, 21)
    logits, spans = build.normal(38, 32).mul_(3).round_()[:, :21], build.spans(CHUNKS)
    return ops.Route(logits=logits, spans=spans, normalize=normalize, first_expert=14, out=out)


def experts(build: CaseBuilder, format: Format, rounded: bool, gated: bool) -> ops.Matmul:
    """The runs have every length from 1 to 9, and then a long one."""
    counts = torch.tensor([*range(1, 10), 37])
    firsts, pairs = counts.cumsum(0) - counts, int(counts.sum())
    runs = torch.stack([torch.arange(len(counts)) * 2 % 5, firsts, counts], 1)
    routing = replace(
        _routed(build),
        sources=build.integers(0, 38, pairs),
        runs=build.hold(F.pad(runs, (0, 0, 0, 2)).int()),
    )
    return ops.Matmul(
        weight=build.weight(format, 5 * 4 * PANEL, 333),
        x=build.input_operand(38 if gated else routing.pairs, 333, rounded),
        out=build.output_operand(routing.pairs, (2 if gated else 4) * PANEL, rounded=False),
        bias=build.normal(5 * 4 * PANEL),
        gated=gated,
        routing=routing,
        sources=routing.sources if gated else None,
    )


def combine(build: CaseBuilder) -> ops.Combine:
    routing = _routed(build)
    return ops.Combine(
        results=build.normal(routing.pairs, 96),
        routing=routing,
        shared=build.normal(38, 96),
        shared_gate=build.normal(38, 32)[:, :1],
        out=build.output(38, 96),
    )


def _routed(build: CaseBuilder) -> Routing:
    (op := route(build)).twin()
    return op.out


def angles(build: CaseBuilder, channels: int = 40) -> ops.Angles:
    return ops.Angles(
        positions=build.integers(0, 200_000, 5, 3),
        frequencies=build.normal(channels).abs_(),
        axis_of=build.integers(0, 3, channels),
        gain=1.25,
        out=build.output(5, 2, channels),
    )


def rotary(
    build: CaseBuilder,
    kind: str,
    size: int,
    channels: int,
    normed: bool = True,
    after: bool = False,
) -> ops.Rotary:
    spans = build.spans(CHUNKS)
    pages = build.pages(kind, 2, size, [96] * len(CHUNKS))
    build.watch(
        "the cache",
        lambda: torch.cat(
            [each for slot in range(len(CHUNKS)) for each in pages.read(slot, 0, 96)]
        ),
        edge=torch.finfo(FLOATS[kind]).eps,
    )
    q, k, v = build.normal(spans.rows, 8, size).split_with_sizes([4, 2, 2], 1)
    return ops.Rotary(
        q=q,
        k=k,
        v=v,
        q_norm=build.normal(size) if normed else None,
        k_norm=build.normal(size) if normed else None,
        epsilon=0.01,
        norm_after=after,
        angles=build.normal(spans.rows, 2, channels),
        spans=spans,
        pages=pages,
        queries=build.output(spans.rows, 4, pages.padded_size),
    )


def attention(
    build: CaseBuilder, kind: str, size: int, sharing: int, ranges: Ranges, gated: bool = False
) -> ops.PagedAttention:
    """`sharing` query heads share each KV head. The gated form also leaves position 0 empty."""
    first = int(gated)
    ranges = [(start + first, count) for start, count in ranges]
    spans = build.spans(ranges)
    widest = max(count for _, count in ranges)
    start = ranges[0][0] if widest >= MANY_ROWS else None
    segment = Segment(range(len(ranges)), range(spans.rows), widest, start)
    pages = build.pages(kind, 2, size, [sum(each) for each in ranges])
    for slot, start, rows in spans:
        length = start + rows.stop - rows.start - first
        pages.write(slot, first, build.normal(length, 2, size), build.normal(length, 2, size))
    heads = 2 * sharing
    queries = build.normal(spans.rows, heads, round_up(size, LANES))
    queries[..., size:] = 0
    return ops.PagedAttention(
        queries=queries,
        spans=spans,
        segment=segment,
        pages=pages,
        scale=2 * size**-0.5,
        out=build.output_operand(spans.rows, heads * size, True),
        gate=build.normal(spans.rows, heads, 2 * size)[..., size:] if gated else None,
        first_position=first,
    )


def convolve(
    build: CaseBuilder, size: int, taps: int, ranges: Ranges, ring: int = 5
) -> ops.Convolve:
    spans, channels = build.spans(ranges), 4 * size + 160
    rings = build.normal(len(ranges), max(ring, taps - 1), channels)
    build.watch("the rings", lambda: rings)
    return ops.Convolve(
        x=build.normal(spans.rows, channels + 32)[:, :channels],
        weight=build.normal(taps, channels),
        spans=spans,
        rings=rings,
        key_heads=2,
        key_size=size,
        out=build.output(spans.rows, channels),
    )


def delta(build: CaseBuilder, key_size: int, size: int, ranges: Ranges, ring: int = 3) -> ops.Delta:
    spans, heads = build.spans(ranges), 6
    states = build.normal(len(ranges), ring, heads, size, key_size)
    build.watch("the states", lambda: states)
    widths = [heads * size, heads, heads]
    z, a, b = build.normal(spans.rows, sum(widths)).mul_(4).split_with_sizes(widths, 1)
    return ops.Delta(
        mixed=build.normal(spans.rows, 4 * key_size + heads * size).mul_(key_size**-0.5),
        z=z,
        a=a,
        b=b,
        a_log=build.normal(heads),
        dt_bias=build.normal(heads),
        norm=build.normal(size),
        epsilon=0.001,
        key_heads=2,
        spans=spans,
        states=states,
        out=build.output_operand(spans.rows, heads * size, rounded=True),
    )


def accept(build: CaseBuilder) -> ops.Accept:
    """Spans with drafts, and then a prompt that ends and one that goes on."""
    spans = build.spans([(7 * x, (4, 4, 1, 0, 3)[x % 5]) for x in range(40)] + [(5, 21)] * 2)
    count, rows, (_, starts, counts, firsts) = len(spans), spans.rows, spans.table.cpu().T
    drafts, following = (counts - 1).clamp(min=0), torch.full_like(counts, -1)
    drafts[-2:], following[-1] = 0, 9
    limits = starts + counts + build.integers(-2, 5, count).cpu()
    return ops.Accept(
        spans=spans,
        drafting=build.hold(torch.stack([drafts, firsts + drafts, following, limits], 1)),
        tokens=build.integers(5, 7, rows),
        positions=build.integers(0, 999, rows, 3),
        samples=build.integers(5, 7, rows),
        kept_spans=build.integer_output(count, 4),
        next_tokens=build.integer_output(rows),
        last_rows=build.integer_output(count),
        chain_spans=build.integer_output(3, count, 4),
        chain_tokens=build.integer_output(count),
        chain_positions=build.integer_output(3, count, 3),
    )


def gather(build: CaseBuilder) -> ops.Gather:
    out = build.output_operand(4, 352, rounded=True)
    return ops.Gather(x=build.normal(9, 352), rows=build.integers(0, 9, 4), out=out)


def sample(build: CaseBuilder, vocabulary: int = 1003, split: bool = False) -> ops.Sample:
    slots = len(SAMPLINGS)
    spans = build.spans([(20 + slot, 3 - (slot == 1)) for slot in range(slots)])
    logits = build.normal(spans.rows, round_up(vocabulary)).mul_(2)
    logits[:, :12] += 4  # The tokens of the history lead, so that penalties decide.
    logits[:, vocabulary:] = torch.nan
    logits[7, 5], logits[10, vocabulary - 1] = torch.inf, torch.nan
    settings = np.stack([encode_settings(each, 9, 2**40 + 7) for each in SAMPLINGS])
    histories = build.integers(-1, 12, slots, 40)
    build.watch("the histories", lambda: histories, 0)
    return ops.Sample(
        logits=logits[:, :vocabulary],
        split=Split(ALONE, 0, np.ones(2, np.int32)) if split else None,
        vocabulary=vocabulary,
        spans=spans,
        tokens=build.integers(0, 12, spans.rows),
        settings=build.hold(torch.from_numpy(settings)),
        masked=build.integers(0, 2, spans.rows),
        masks=build.integers(-(2**31), 2**31, spans.rows, divide_up(vocabulary, 32)),
        histories=histories,
        samples=build.integer_output(spans.rows),
    )


def top_logits(build: CaseBuilder, vocabulary: int = 5003) -> ops.TopLogits:
    """Logits repeat, so ties are decided too."""
    out = build.allocate((6, 2, WIDTH))
    build.watch("the masses", lambda: out[..., 1])
    build.watch("the logits and tokens", lambda: torch.cat([out[..., :1], out[..., 2:]], 2), 0)
    return ops.TopLogits(
        logits=build.normal(6, round_up(vocabulary)).mul_(8).round_()[:, :vocabulary],
        wanted=build.hold(torch.tensor([20, -1, 0, 5, 20, 20], dtype=torch.int32)),
        samples=build.hold(torch.tensor([7, 7, 3, 12, -1, 9999], dtype=torch.int32)),
        first_token=5,
        rank=1,
        out=out,
    )


def quantize(build: CaseBuilder, format: Format) -> ops.Quantize:
    width = divide_up(300, format.group) * format.group
    source = build.normal(3, width, PANEL)
    source[0, :, :3] = 0
    out = PackedWeight.empty(format, 3 * PANEL, width, build.allocate)

    # Two steps may fit about equally well, so compare how good the result is.
    def error() -> torch.Tensor:
        return (out.dequantize() - source.mT.flatten(0, 1)).square().mean(1)

    build.watch("each row's squared error", error, 0.1)
    build.watch("the squared error", lambda: error().mean(0, keepdim=True), 5e-3)
    return ops.Quantize(
        source=source,
        stretches=build.hold(torch.tensor([1, 0.9, 1.1], dtype=torch.float32)),
        out=out,
    )
