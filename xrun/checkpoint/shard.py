"""One safetensors file: its header, checked against its size, and its tensors, mapped."""

import json
import math
import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xrun.io.files import MAP_NORESERVE

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
LFS_POINTER = b"version https://git-lfs"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclass(frozen=True)
class TensorInfo:
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True)
class Header:
    """Offsets count from the start of the data, which fills the end of the file."""

    tensors: Mapping[str, TensorInfo]
    offsets: Mapping[str, int]
    data_bytes: int


class BadFileError(Exception):
    """What is wrong with a file, worded to follow its name. No `fix` means: get it again."""

    def __init__(self, problem: str, fix: str | None = None) -> None:
        super().__init__(problem)
        self.fix = fix


def changed_error() -> BadFileError:
    return BadFileError(
        "changed after it was opened", "Load the model again once it is fully written."
    )


def refuse_lfs_pointer(start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise BadFileError(
            "is a Git LFS pointer, not the file itself",
            "Run `git lfs install && git lfs pull` in that folder.",
        )


def read_header(path: Path) -> Header:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
        _refuse_other_formats(start)
        length = int.from_bytes(start[:LENGTH_BYTES], "little")
        if length > MAX_HEADER_BYTES:
            raise BadFileError("is damaged: it does not start with a safetensors header")
        if size < LENGTH_BYTES + length:
            raise BadFileError(f"is truncated: it ends inside its header, after {size:,} bytes")
        file.seek(LENGTH_BYTES)
        try:
            entries = json.loads(file.read(length))
        except (ValueError, RecursionError) as error:
            raise BadFileError("is damaged: its header is not valid JSON") from error
    header = parse_header(entries)
    expected = LENGTH_BYTES + length + header.data_bytes
    if size != expected:
        fault = "truncated" if size < expected else "damaged"
        raise BadFileError(f"is {fault}: it has {size:,} bytes and should have {expected:,}")
    return header


def parse_header(entries: Any) -> Header:
    """Check that the tensors tile the data exactly, so that no read can go astray."""
    if not isinstance(entries, dict):
        raise BadFileError("is damaged: its header is not a JSON object")
    tensors, offsets = {}, {}
    for name, entry in entries.items():
        if name != "__metadata__":
            tensors[name], offsets[name] = _parse_entry(name, entry)
    end = 0
    for name in sorted(tensors, key=lambda name: (offsets[name], tensors[name].nbytes)):
        if offsets[name] != end:
            raise BadFileError(f"is damaged: tensor {name} overlaps another or follows a gap")
        end += tensors[name].nbytes
    return Header(tensors, offsets, end)


def map_file(path: Path, header: Header) -> mmap.mmap:
    """A private mapping, so that nothing can ever write to the user's file."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        if path.stat().st_size != LENGTH_BYTES + length + header.data_bytes:
            raise changed_error()
        return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)


def view_tensor(mapping: mmap.mmap, header: Header, name: str) -> torch.Tensor:
    """The tensor keeps the mapping alive."""
    info = header.tensors[name]
    if info.nbytes == 0:
        return torch.empty(info.shape, dtype=info.dtype)
    offset = len(mapping) - header.data_bytes + header.offsets[name]
    data = torch.frombuffer(mapping, dtype=torch.uint8, count=info.nbytes, offset=offset)
    if offset % info.dtype.itemsize:
        data = data.clone()  # Early writers did not align their tensors.
    return data.view(info.dtype).reshape(info.shape)


def _refuse_other_formats(start: bytes) -> None:
    refuse_lfs_pointer(start)
    if start.startswith(b"GGUF"):
        raise BadFileError("is a GGUF file", "Use the model's safetensors release.")
    if start.startswith(b"PK\x03\x04"):
        raise BadFileError(
            "is a pickle archive, which can run code", "Use the model's safetensors release."
        )


def _parse_entry(name: str, entry: Any) -> tuple[TensorInfo, int]:
    if not name.isprintable():  # Errors name tensors.
        raise BadFileError(f"is damaged: it has a tensor named {name[:80]!r}")
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [int(begin), int(end)]} if all(
            type(size) is int and size >= 0 for size in shape
        ):
            if code not in DTYPES:
                raise BadFileError(
                    f"stores {name} as {repr(code[:20])[1:-1]}, a type that xrun cannot read",
                    "Use another release of this model.",
                )
            if end - begin == math.prod(shape) * DTYPES[code].itemsize:
                return TensorInfo(DTYPES[code], tuple(shape), end - begin), begin
    raise BadFileError(f"is damaged: the header's entry for {name} is not valid")
