"""Runs an op's kernels and its torch reference on equal random inputs, and compares the outputs."""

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
    """Run a test case, and describe any difference between the backend and the CPU reference."""
    expected = builder(torch.device("cpu"), out_dtype)
    actual = builder(backend.workspace.device, out_dtype)
    reference, op = case(expected).reference, case(actual)
    # Copy the reference's inputs to the device, since a GPU may have quantized them differently.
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
        # Label a case's sequences as their count × the most rows of one.
        if isinstance(value, tuple):
            value = f"{len(value)}x{max(count for _, count in value)}"
        words.append(f"{name}={value}")
    return " ".join(words)
