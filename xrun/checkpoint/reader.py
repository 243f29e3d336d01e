"""A checkpoint in a folder: its settings, and its tensors, which must not change once seen."""

import hashlib
import json
import mmap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from weakref import WeakValueDictionary

import torch

from xrun.checkpoint import layout
from xrun.checkpoint.shard import (
    BadFileError,
    Header,
    TensorInfo,
    map_file,
    read_header,
    refuse_lfs_pointer,
    view_tensor,
)
from xrun.errors import ModelError, XrunWarning
from xrun.io.json_input import nests_beyond
from xrun.progress import Progress, silent

_CHANGED = ("changed after it was opened", "Load the model again once it is fully written.")
_MOST_JSON_BYTES = 100_000_000
_MOST_JSON_LEVELS = 50  # What reads a config recurses.
_SAMPLED_TENSORS, _SAMPLED_BYTES = 256, 1024


class Checkpoint:
    def __init__(self, name: str, folder: Path, progress: Progress = silent) -> None:
        self.name, self.folder = name, folder
        with self._blaming("."):
            self._files = self._list_files()
        self._stamps: dict[str, tuple[int, ...]] = {}  # of each weight file, when first seen
        self.config = self._read_config()
        self.generation_config = self.read_json(layout.GENERATION_CONFIG)
        index = self._read_index()
        self._headers = self._read_headers(self._weight_files(index), progress)
        self._file_of = self._locate_tensors(index)
        self.tensors: Mapping[str, TensorInfo] = {
            tensor: self._headers[file].tensors[tensor] for tensor, file in self._file_of.items()
        }
        # A file stays mapped only while one of its tensors is alive, so streaming holds no pages.
        self._mappings: WeakValueDictionary[str, mmap.mmap] = WeakValueDictionary()

    def fetch_weights(self, progress: Progress = silent) -> None:
        """Have every weight file here, and as it was when the plan was made."""
        if adapter := layout.adapter_file(self._files):
            warnings.warn(
                f"{self.name} also holds a LoRA adapter ({adapter}), which xrun does not apply. "
                "Merge it into the weights, unless they hold it already.",
                XrunWarning,
                stacklevel=1,
            )
        for file, planned in self._headers.items():
            self._stamps.pop(file, None)  # A load starts, and a chmod since the last is no harm.
            if self._read_header(file) != planned:
                with self._blaming(file):
                    raise BadFileError(*_CHANGED)

    def is_downloaded(self, name: str) -> bool:
        return (self.folder / self._file_of[name]).is_file()

    def read(self, name: str) -> torch.Tensor:
        """A CPU tensor mapped from its file: only what is used is read. Never write to it."""
        if name not in self._file_of:
            raise ModelError(f"{self.name} has no tensor {name}. Use a complete checkpoint.")
        file = self._file_of[name]
        with self._blaming(file):
            self._check_stamp(file)
            mapping = self._mappings.get(file)
            if mapping is None:
                mapping = self._mappings[file] = map_file(self.folder / file)
                self._check_stamp(file)  # It may have been replaced this very moment.
            return view_tensor(mapping, self._headers[file], name)

    def refuse_changes(self) -> None:
        """Passes only if all that has been read so far came from the files as they were opened."""
        for file in self._headers:
            with self._blaming(file):
                self._check_stamp(file)

    @property
    def identity(self) -> str:
        """Changes whenever the weights do. Valid after `fetch_weights`."""
        self.refuse_changes()
        # A read-only image can give two files one stamp, so their contents count too.
        return _digest([str(self.folder), sorted(self._stamps.items()), self.sample_digest()])

    def sample_digest(self) -> str:
        """Tells a fine-tune from its base by samples, since reading every byte would take minutes.

        Batch output stores it, so it must stay as it is.
        """
        total = hashlib.sha256()
        # Not every nth name, which could miss one kind of projection in every layer.
        for name in sorted(self.tensors, key=_digest)[:_SAMPLED_TENSORS]:
            data = self.read(name).reshape(-1).view(torch.uint8)
            for start in (0, len(data) // 2):
                total.update(data[start : start + _SAMPLED_BYTES].numpy().tobytes())
        return total.hexdigest()[:16]

    def _check_stamp(self, file: str) -> None:
        """Programs can set a file's mtime back, but not its ctime."""
        status = (self.folder / file).stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if self._stamps.setdefault(file, stamp) != stamp:
            raise BadFileError(*_CHANGED)

    def _read_config(self) -> dict[str, Any]:
        if layout.CONFIG not in self._files:
            layout.refuse_other_formats(self.name, self._files)
            raise ModelError(
                f"{self.name} has no config.json. Give the folder or hub id of a model in "
                "transformers' format, with config.json at its top level."
            )
        return self.read_json(layout.CONFIG)

    def read_json(self, file: str) -> dict[str, Any]:
        """A file that the checkpoint does not have reads as empty."""
        if file not in self._files:
            return {}
        with self._blaming(file):
            if (self.folder / file).stat().st_size > _MOST_JSON_BYTES:
                raise BadFileError("is far too large for a file of settings")
            content = (self.folder / file).read_bytes()
            refuse_lfs_pointer(content)
            try:
                value = json.loads(content)
            except (ValueError, RecursionError) as error:
                raise BadFileError(f"is not valid JSON ({error})") from error
            if not isinstance(value, dict):
                raise BadFileError("does not hold a JSON object")
            if nests_beyond(value, _MOST_JSON_LEVELS):
                raise BadFileError(f"nests more than {_MOST_JSON_LEVELS} levels deep")
            return value

    def _read_index(self) -> dict[str, str]:
        if layout.INDEX not in self._files:
            return {}
        index = self.read_json(layout.INDEX).get("weight_map")
        with self._blaming(layout.INDEX):
            if not isinstance(index, dict) or not index:
                raise BadFileError("has no weight_map")
            for file in index.values():
                if not _is_inside(file):
                    raise BadFileError(f"names {file!r}, which is not a file of the checkpoint")
        # As in transformers, a single file wins over an index left behind by an earlier save.
        return {} if layout.SINGLE in self._files.difference(index.values()) else index

    def _weight_files(self, index: Mapping[str, str]) -> list[str]:
        files = layout.weight_files(self.name, self._files, index)
        if missing := [file for file in files if not self._has(file)]:
            more = f" and {len(missing) - 1} more of its weight files" if missing[1:] else ""
            raise ModelError(
                f"{self.name} is missing {missing[0]}{more}. "
                "Download the rest, or use a complete copy of the model."
            )
        return files

    def _list_files(self) -> frozenset[str]:
        """The top level only."""
        return frozenset(path.name for path in self.folder.iterdir())

    def _has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def _read_headers(self, files: list[str], progress: Progress) -> dict[str, Header]:
        return {file: self._read_header(file) for file in files}

    def _read_header(self, file: str) -> Header:
        with self._blaming(file):
            self._check_stamp(file)
            return read_header(self.folder / file)

    def _repair(self, file: str) -> str:
        return "Download or copy it again."

    def _locate_tensors(self, index: Mapping[str, str]) -> dict[str, str]:
        """The files have the last word on where a tensor is; the index only says it must exist."""
        file_of: dict[str, str] = {}
        for file, header in self._headers.items():
            for tensor in header.tensors:
                if file_of.setdefault(tensor, file) != file:
                    raise ModelError(
                        f"{self.name} has tensor {tensor} in both {file_of[tensor]} and {file}. "
                        "Remove the file that does not belong, or download the model again."
                    )
        for tensor, file in index.items():
            if tensor not in file_of:
                raise ModelError(
                    f"{self.folder / file} lacks tensor {tensor}, which the index places there. "
                    f"{self._repair(file)}"
                )
        return file_of

    @contextmanager
    def _blaming(self, file: str) -> Iterator[None]:
        path = self.folder / file
        try:
            yield
        except BadFileError as error:
            raise ModelError(f"{path} {error}. {error.fix or self._repair(file)}") from error
        except OSError as error:
            raise ModelError(
                f"{path} cannot be read: {error.strerror or error}. "
                "Check that it exists and is readable."
            ) from error


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _is_inside(file: object) -> bool:
    if not isinstance(file, str) or not file.isprintable():
        return False
    path = PurePosixPath(file)
    return not path.is_absolute() and ".." not in path.parts
