"""Runs an op and its reference on equal random tensors, and compares all that either writes."""

from collections.abc import Callable
from functools import partial

import torch

from xrun.kernels import ops
from xrun.kernels.op import Case
from xrun.kernels.runtime.backend import Backend
from xrun.kernels.selfcheck.case_builder import CaseBuilder


def check(
    case: Case,
    backend: Backend,
    out_dtype: torch.dtype = torch.float32,
    builder: Callable[[torch.device, torch.dtype], CaseBuilder] = CaseBuilder,
) -> str | None:
    """How the backend's result differs from the reference's on the CPU, or None if it does not."""
    expected = builder(torch.device("cpu"), out_dtype)
    actual = builder(backend.workspace.device, out_dtype)
    reference, op = case(expected).reference, case(actual)
    # Both sides get the CPU's inputs, since a GPU may have rounded one to a neighbouring code.
    for theirs, ours in zip(actual.memory, expected.memory, strict=True):
        theirs.copy_(ours)
    reference()
    backend.run(op)
    backend.wait()
    pairs = zip(expected.results, actual.results, strict=True)
    slack = backend.rounding(op)
    return next(filter(None, (ours.compare(theirs.read(), slack) for ours, theirs in pairs)), None)


def all_cases() -> dict[str, Case]:
    kinds = (kind for _, kind in sorted(vars(ops).items()) if hasattr(kind, "case"))
    return {label(case): case for kind in kinds for case in kind.all_cases()}


def label(case: Case) -> str:
    assert isinstance(case, partial)
    words = [case.func.__qualname__.lower().removesuffix(".case")]
    for name, value in case.keywords.items():
        if isinstance(value, tuple):  # Ranges are shown as spans × the most rows.
            value = f"{len(value)}x{max(count for _, count in value)}"
        words.append(f"{name}={value}")
    return " ".join(words)
