"""intel-extension-for-pytorch's fused ops, for the torch backend. xrun needs none of them."""

import importlib
import io
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch

from xrun.errors import XrunWarning, first_line
from xrun.kernels import ops
from xrun.kernels.op import Case
from xrun.kernels.runtime.backend import Fused, TorchBackend
from xrun.kernels.runtime.memory import Workspace
from xrun.kernels.runtime.toolchain import installed_version
from xrun.kernels.selfcheck.comparison import check

PACKAGE = "intel-extension-for-pytorch"


def fused_ops(device: torch.device) -> Fused:
    """The IPEX fused ops that match xrun's torch references on this device; none without IPEX."""
    version = installed_version(PACKAGE)
    if version is None:
        return {}
    try:
        library = _import_library(version, device)
    except ImportError as reason:
        fix = f"xrun does not need it: `pip uninstall {PACKAGE}`."
        warnings.warn(f"{PACKAGE} {version} is not used: {reason}.\n{fix}", XrunWarning, 1)
        return {}
    candidates: list[tuple[type, Callable[[Any], None], Case]] = [
        (ops.Norm, partial(_norm, library), partial(ops.Norm.case, width=352)),
        (ops.Activate, partial(_activate, library), ops.Activate.case),
    ]
    return {kind: run for kind, run, case in candidates if _agrees({kind: run}, case, device)}


def _import_library(version: str, device: torch.device) -> Any:
    # Importing IPEX with a torch release that it was not built for exits the process.
    release = ".".join(version.split(".")[:2])
    if not torch.__version__.startswith(f"{release}."):
        raise ImportError(f"it needs torch {release}, and this is {torch.__version__}")
    if device.type == "xpu" and "xpu" not in version:
        raise ImportError("it is the CPU build")
    try:
        # IPEX prints warnings to stdout, which xrun reserves for the model's output.
        with redirect_stdout(io.StringIO()):
            return importlib.import_module("intel_extension_for_pytorch.llm.functional")
    except (Exception, SystemExit) as error:
        summary = f"{type(error).__name__}: {first_line(error)}"
        raise ImportError(f"importing it failed ({summary})") from error


def _agrees(fused: Fused, case: Case, device: torch.device) -> bool:
    try:
        return check(case, TorchBackend(Workspace(device), fused)) is None
    except Exception:  # Different IPEX builds lack different ops, and raise different errors.
        return False


def _norm(library: Any, op: ops.Norm) -> None:
    # IPEX's RMS norm would include a padded row's zeros in its mean.
    if op.width != op.residual.shape[1] or not op.is_plain:
        op.reference()
        return
    if op.update is not None:
        op.residual.add_(op.reference_update())
    normed = library.rms_norm(op.residual.contiguous(), op.weight, op.epsilon)
    # Adding length - length turns a row that overflows into NaN, as xrun's own Norm op does.
    length = torch.linalg.vector_norm(op.residual, dim=-1, keepdim=True)
    op.out.write(normed + (length - length))


def _activate(library: Any, op: ops.Activate) -> None:
    if op.activation != "Silu" or op.up is None:
        op.reference()
        return
    gate = op.gate.contiguous()
    op.out.write(library.silu_mul(gate, op.up.contiguous(), torch.empty_like(gate)))
