"""A checkpoint that is a folder on this machine."""

import difflib
import os
from collections.abc import Collection
from pathlib import Path

from xrun.checkpoint.layout import gguf_error
from xrun.checkpoint.shard import Header, read_header
from xrun.errors import ModelError
from xrun.progress import Progress


class LocalFolder:
    def __init__(self, name: str, folder: Path) -> None:
        if not folder.is_dir():
            if folder.suffix.lower() == ".gguf":
                raise gguf_error(name)
            raise ModelError(
                f"{name} is a file. Give the folder that holds config.json and the safetensors "
                f"weights, such as {folder.parent}."
            )
        self.folder = folder.resolve()
        self.files = frozenset(path.name for path in self.folder.iterdir())

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def header(self, file: str) -> Header:
        return read_header(self.folder / file)

    def fetch(self, files: Collection[str], progress: Progress) -> None:
        """A folder has nothing to download."""

    def repair(self, file: str) -> str:
        return "Download or copy it again."


def path_hint(path: Path) -> str:
    """A question that suggests the closest existing folder, or nothing."""
    if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK):  # noqa: PTH112
        names = [sibling.name for sibling in path.parent.iterdir()]
        for close in difflib.get_close_matches(path.name, names, cutoff=0.75):
            if (path.parent / close).is_dir():
                return f" Did you mean {path.parent / close}?"
    return ""
