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
    expected, actual = (
        builder(x, out_dtype) for x in (torch.device("cpu"), backend.workspace.device)
    )
    reference, op = case(expected).reference, case(actual)
    # Inputs are rounded as they are made, and a GPU's arithmetic may tip one to the next code.
    for theirs, ours in zip(actual.memory, expected.memory, strict=True):
        theirs.copy_(ours)
    reference()
    backend.run(op)
    backend.wait()
    pairs = zip(expected.results, actual.results, strict=True)
    slack = backend.rounding(op)
    return next(filter(None, (ours.compare(theirs.read(), slack) for ours, theirs in pairs)), None)


def all_cases() -> dict[str, Case]:
    kinds = (getattr(ops, name) for name in ops.__all__)
    return {label(x): x for kind in kinds if hasattr(kind, "case") for x in kind.all_cases()}


def label(case: Case) -> str:
    assert isinstance(case, partial)
    name = case.func.__qualname__.lower().removesuffix(".case")
    return " ".join([name, *map(_label, case.keywords.items())])


def _label(item: tuple[str, object]) -> str:
    name, value = item
    if isinstance(value, tuple):
        value = f"{len(value)}x{max(count for _, count in value)}"
    return f"{name}={value}"
