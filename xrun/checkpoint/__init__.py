"""Checkpoints in a folder or on the hub: their configs, and their tensors mapped from disk."""

import os
import re
from pathlib import Path

from xrun.checkpoint.base import Checkpoint
from xrun.checkpoint.gguf.checkpoint import GgufCheckpoint
from xrun.checkpoint.gguf.header import MAGIC
from xrun.checkpoint.gguf.names import choose_file, has_only_gguf, is_gguf
from xrun.checkpoint.layout import path_hint
from xrun.checkpoint.reader import SafetensorsCheckpoint
from xrun.checkpoint.safetensors_file import TensorInfo
from xrun.errors import ModelError, UsageError
from xrun.progress import Progress, silent

__all__ = ["Checkpoint", "TensorInfo", "open_checkpoint"]

HUB_NAME = r"\w(?:[\w.-]{0,94}\w)?"
HUB_ID = re.compile(rf"(?!.*(?:--|\.\.|\.git$))(?:{HUB_NAME}/)?{HUB_NAME}", re.ASCII)


def open_checkpoint(
    model: str, revision: str | None = None, progress: Progress = silent
) -> Checkpoint:
    """Open a GGUF file, or a folder or a hub id with an optional :QUANT.

    This reads small files and headers, and downloads no weights.
    """
    if not model.strip():
        raise UsageError("The model's name is empty. Give --model a folder, a file or a hub id.")
    # Unlike Path's, these two functions never raise on an odd name.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if (is_local := os.path.exists(path)) and revision:  # noqa: PTH110
        raise UsageError(f"--revision is for hub ids, and {model} is a local path. Drop it.")
    if is_local:
        return (
            _open_folder(model, path, None, progress) if path.is_dir() else _open_file(model, path)
        )
    place, _, quant = model.partition(":")
    if place and quant and os.path.isdir(folder := os.path.expanduser(place)):  # noqa: PTH111, PTH112
        if revision:
            raise UsageError(f"--revision is for hub ids, and {place} is a local path. Drop it.")
        return _open_folder(place, Path(folder), quant, progress)
    if is_gguf(place) and not quant:
        raise ModelError(
            f"Model file {model} was not found. "
            f"Check the path, or give a hub id such as owner/name:Q4_K_M.{path_hint(path)}"
        )
    if not HUB_ID.fullmatch(place) or model.endswith(":"):
        raise ModelError(
            f"Model folder {model} was not found. "
            f"Check the path, or give a hub id such as owner/name.{path_hint(path)}"
        )
    from xrun.checkpoint.hub import open_hub  # Folders need not pay for the hub's client.

    return open_hub(model, revision or None, progress)


def _open_folder(name: str, folder: Path, quant: str | None, progress: Progress) -> Checkpoint:
    files = [path.name for path in folder.glob("*")]
    if quant:
        files += [str(path.relative_to(folder)) for path in folder.glob("*/*")]
        return GgufCheckpoint(f"{name}:{quant}", folder.resolve(), choose_file(name, files, quant))
    if has_only_gguf(files):
        return GgufCheckpoint(name, folder.resolve(), choose_file(name, files, None))
    return SafetensorsCheckpoint(name, folder.resolve(), progress)


def _open_file(name: str, path: Path) -> Checkpoint:
    if not (is_gguf(path.name) or _begins_as_gguf(path)):
        raise ModelError(
            f"{name} is a file, and not a GGUF one. Give the folder that holds config.json and "
            f"the safetensors weights, such as {path.parent}."
        )
    # The file itself may be a link, as in the hub's cache, and its name tells its other parts.
    return GgufCheckpoint(name, path.parent.resolve(), path.name)


def _begins_as_gguf(path: Path) -> bool:
    """Some programs keep their models under names with no suffix."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
