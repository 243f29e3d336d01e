"""Which cases are run: one like each op of a plan, or the whole table."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from xrun.kernels import cases, ops
from xrun.kernels.cases import CHUNKS, DECODING, PROMPT
from xrun.kernels.checking import Case
from xrun.kernels.config import MANY_ROWS
from xrun.kernels.op import Op
from xrun.kernels.packed import Format
from xrun.kernels.variants import Choice

FORMATS = (
    Format("float32"),
    Format("float16"),
    Format("bfloat16"),
    Format("int4", 32, "float16"),
    Format("int8", 128, "float16"),
    Format("int4", 96, "bfloat16", zeros=True),
    Format("int8", 64, "float32", zeros=True),
    Format("e4m3", 128, "bfloat16"),
    Format("e5m2", 352, "float32"),
)


def cases_like(choice: Choice) -> list[Case]:
    """Small cases that run all the code that an op of a real step could."""
    match op := choice.op:
        case ops.Matmul():
            kind: dict[str, Any] = {"rounded": op.rounded, "gated": op.gated}
            kind["format"] = op.weight.format
            if op.routing:
                return [partial(cases.experts, **kind)]
            if choice.variant.through_torch:
                return [partial(cases.matmul, **kind, rows=MANY_ROWS + 3)]
            # Each count of rows may have a body of its own.
            counts = [*range(1, choice.config.rows + 1), 19]
            return [partial(cases.matmul, **kind, rows=rows) for rows in counts]
    return [_case_like(op, choice.variant.through_torch)]


def _case_like(op: Op, through_torch: bool) -> Case:
    match op:
        case ops.Embed():
            return partial(cases.embed, format=op.table.format)
        case ops.Norm():
            rounded = op.out.codes is not None
            return partial(cases.norm, rounded=rounded, update=op.update is not None)
        case ops.Reorder():
            return partial(cases.reorder, routed=op.routing is not None)
        case ops.Route():
            return partial(cases.route, normalize=op.normalize)
        case ops.Rotary():
            kind, size, channels = op.pages.kind, op.pages.head_size, op.angles.shape[2]
            norms: dict[str, Any] = {"normed": op.q_norm is not None, "after": op.norm_after}
            return partial(cases.rotary, kind=kind, size=size, channels=channels, **norms)
        case ops.PagedAttention():
            return partial(
                cases.attention,
                kind=op.pages.kind,
                size=op.pages.head_size,
                sharing=op.queries.shape[1] // op.pages.heads,
                ranges=PROMPT if through_torch else DECODING if op.segment.widest == 1 else CHUNKS,
                gated=op.gate is not None,
            )
        case ops.Convolve():
            return partial(cases.convolve, size=op.key_size, taps=len(op.weight), ranges=CHUNKS)
        case ops.Delta():
            size, key_size = op.states.shape[3:]
            return partial(cases.delta, key_size=key_size, size=size, ranges=CHUNKS)
        case ops.Sample():
            return partial(cases.sample, split=op.split is not None)
        case ops.Quantize():
            return partial(cases.quantize, format=op.out.format)
    return partial(_UNSPECIALISED[type(op)])


_UNSPECIALISED: dict[type, Case] = {
    ops.Accept: cases.accept,
    ops.TopLogits: cases.top_logits,
    ops.Activate: cases.activate,
    ops.Angles: cases.angles,
    ops.Gather: cases.gather,
    ops.Combine: cases.combine,
}


def all_cases() -> dict[str, Case]:
    return {label(case): case for case in _cases()}


def label(case: Case) -> str:
    assert isinstance(case, partial)
    return " ".join([case.func.__name__, *map(_label, case.keywords.items())])


def _cases() -> Iterator[partial]:  # type: ignore[type-arg]
    for format in FORMATS:
        yield partial(cases.embed, format=format)
        for rounded in {format.is_integer, format.is_integer and not format.zeros}:
            case = partial(cases.matmul, format=format, rounded=rounded)
            for rows in (1, 2, 3, 4, 5, 7, 19, MANY_ROWS + 3):
                yield partial(case, gated=False, rows=rows)
            yield partial(cases.experts, format=format, rounded=rounded, gated=False)
            yield partial(case, gated=False, rows=MANY_ROWS + 3, prefill=False)
            yield partial(case, gated=False, rows=13, columns=20)
            yield partial(case, gated=False, rows=37, columns=8200)
            if rounded or format.kind == "bfloat16":
                yield from (partial(case, gated=True, rows=rows) for rows in (1, 18, MANY_ROWS + 3))
                yield partial(cases.experts, format=format, rounded=rounded, gated=True)
        if format.kind in ("int4", "int8", "e4m3") and not format.zeros:
            yield partial(cases.quantize, format=format)
    yield partial(cases.quantize, format=Format("int8", 32, "float16"))
    yield partial(cases.norm)
    yield partial(cases.norm, width=20, rounded=False, update=False)
    yield from (partial(cases.angles), partial(cases.activate), partial(cases.reorder))
    yield partial(cases.rotary, kind="e4m3", size=128, channels=128)
    yield partial(cases.rotary, kind="e5m2", size=64, channels=64)
    yield partial(cases.rotary, kind="bfloat16", size=64, channels=64, normed=False)
    yield partial(cases.rotary, kind="float16", size=128, channels=128, after=True)
    yield partial(cases.rotary, kind="float32", size=72, channels=36)
    for kind, size, sharing in (
        ("bfloat16", 64, 1),
        ("float16", 128, 7),
        ("float32", 72, 3),
        ("e4m3", 128, 4),
        ("e5m2", 64, 2),
    ):
        for ranges in (DECODING, CHUNKS, PROMPT):
            yield partial(cases.attention, kind=kind, size=size, sharing=sharing, ranges=ranges)
    yield partial(
        cases.attention, kind="bfloat16", size=64, sharing=1, ranges=((700, 1),), gated=True
    )
    for ranges in (DECODING, CHUNKS, ((1, 3), (2, 2))):
        for ring in (1, 4):
            yield partial(cases.convolve, size=128, taps=4, ranges=ranges, ring=ring + 2)
            yield partial(cases.delta, key_size=128, size=128, ranges=ranges, ring=ring)
    yield partial(cases.delta, key_size=32, size=96, ranges=CHUNKS)
    yield partial(cases.accept)
    yield from (partial(cases.top_logits), partial(cases.top_logits, vocabulary=13))
    yield partial(cases.gather)
    yield from (partial(cases.route), partial(cases.route, normalize=False), partial(cases.combine))
    yield partial(cases.reorder, routed=True)
    yield partial(cases.sample)
    yield partial(cases.sample, split=True)
    yield partial(cases.sample, vocabulary=13, split=True)
    yield partial(cases.sample, vocabulary=13)


def _label(item: tuple[str, object]) -> str:
    name, value = item
    if isinstance(value, tuple):
        value = f"{len(value)}x{max(count for _, count in value)}"
    return f"{name}={value}"
