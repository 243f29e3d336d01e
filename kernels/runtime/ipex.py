"""intel-extension-for-pytorch's fused ops, for the torch backend. xrun needs none of them."""

import importlib
import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import metadata
from typing import Any

import torch

from xrun.errors import XrunWarning, first_line
from xrun.kernels import ops
from xrun.kernels.op import Case
from xrun.kernels.runtime.backend import Fused, TorchBackend
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.selfcheck.comparison import check

PACKAGE = "intel-extension-for-pytorch"
_REMOVE = f"xrun does not need it: `pip uninstall {PACKAGE}`."


def installed_version() -> str | None:
    try:
        return metadata.version(PACKAGE)
    except metadata.PackageNotFoundError:
        return None


def mismatch(version: str, device: torch.device) -> str | None:
    """Why it must not be imported. Beside another release of torch, that ends the process."""
    release = ".".join(version.split(".")[:2])
    if not torch.__version__.startswith(f"{release}."):
        return (
            f"{PACKAGE} {version} is not used: it needs torch {release}, "
            f"and this is {torch.__version__}.\n{_REMOVE}"
        )
    if device.type == "xpu" and "xpu" not in version:
        return f"{PACKAGE} {version} is not used: it is the CPU build.\n{_REMOVE}"
    return None


def fused_ops(device: torch.device) -> Fused:
    """Those that equal their references on this device."""
    if (version := installed_version()) is None:
        return {}
    if reason := mismatch(version, device):
        warnings.warn(reason, XrunWarning, stacklevel=1)
        return {}
    try:
        with redirect_stdout(io.StringIO()):  # It prints its complaints where the answer goes.
            library = importlib.import_module("intel_extension_for_pytorch.llm.functional")
    except (Exception, SystemExit) as error:
        summary = f"{type(error).__name__}: {first_line(error)}"
        reason = f"{PACKAGE} {version} is not used: importing it failed ({summary}).\n{_REMOVE}"
        warnings.warn(reason, XrunWarning, stacklevel=1)
        return {}
    candidates: list[tuple[type, Callable[[Any], None], Case]] = [
        (ops.Norm, partial(_norm, library), partial(ops.Norm.case, width=352)),
        (ops.Activate, partial(_activate, library), ops.Activate.case),
    ]
    return {kind: run for kind, run, case in candidates if _agrees({kind: run}, case, device)}


def _agrees(fused: Fused, case: Case, device: torch.device) -> bool:
    try:
        return check(case, TorchBackend(Workspace(device), fused)) is None
    except Exception:  # Its builds differ in which ops they have, and in how they say so.
        return False


def _norm(library: Any, op: ops.Norm) -> None:
    # Its mean would count the padding.
    if op.width != op.residual.shape[1] or not op.is_plain:
        op.reference()
        return
    if op.update is not None:
        op.residual.add_(op.update)
    normed = library.rms_norm(op.residual.contiguous(), op.weight, op.epsilon)
    # As in the reference, a row that overflows becomes NaN and not a quiet zero.
    length = torch.linalg.vector_norm(op.residual, dim=-1, keepdim=True)
    op.out.write(normed + (length - length))


def _activate(library: Any, op: ops.Activate) -> None:
    if op.activation != "Silu":
        op.reference()
        return
    gate = op.gate.contiguous()
    op.out.write(library.silu_mul(gate, op.up.contiguous(), torch.empty_like(gate)))
