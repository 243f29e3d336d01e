"""Checkpoints in a folder or on the hub: their configs, and their tensors mapped from disk."""

import os
import re
from pathlib import Path

from xrun.checkpoint.base import Checkpoint
from xrun.checkpoint.gguf.checkpoint import GgufCheckpoint
from xrun.checkpoint.layout import path_hint
from xrun.checkpoint.reader import SafetensorsCheckpoint
from xrun.checkpoint.shard import TensorInfo
from xrun.errors import ModelError, UsageError
from xrun.progress import Progress, silent

__all__ = ["Checkpoint", "TensorInfo", "open_checkpoint"]

HUB_NAME = r"\w(?:[\w.-]{0,94}\w)?"
HUB_ID = re.compile(rf"(?!.*(?:--|\.\.|\.git$))(?:{HUB_NAME}/)?{HUB_NAME}", re.ASCII)


def open_checkpoint(
    model: str, revision: str | None = None, progress: Progress = silent
) -> Checkpoint:
    """Open a folder or a hub id. This reads small files and headers, and downloads no weights."""
    if not model.strip():
        raise UsageError("The model's name is empty. Give --model a folder or a hub id.")
    # Unlike Path's, these two functions never raise on an odd name.
    path = Path(os.path.expanduser(model))  # noqa: PTH111
    if (is_local := os.path.exists(path)) and revision:  # noqa: PTH110
        raise UsageError(f"--revision is for hub ids, and {model} is a local path. Drop it.")
    if is_local and path.is_dir():
        return SafetensorsCheckpoint(model, path.resolve(), progress)
    if is_local and model.lower().endswith(".gguf"):
        # The file itself may be a link, as in the hub's cache, and its name tells its other parts.
        return GgufCheckpoint(model, path.parent.resolve(), path.name, progress)
    if is_local:
        raise ModelError(
            f"{model} is a file. Give the folder that holds config.json and the safetensors "
            f"weights, such as {path.parent}."
        )
    if not HUB_ID.fullmatch(model):
        raise ModelError(
            f"Model folder {model} was not found. "
            f"Check the path, or give a hub id such as owner/name.{path_hint(path)}"
        )
    from xrun.checkpoint.hub import open_hub  # Folders need not pay for the hub's client.

    return open_hub(model, revision or None, progress)
