"""The disk cache of weights that were quantized at load, so that only the first load is slow.

An entry is a line of JSON that describes it, the tensors' bytes in order, and their CRC-32.
"""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from xrun.io.cache import WEIGHTS, cache_folder, make_room
from xrun.io.files import replacing
from xrun.progress import Progress

_PIECE = 1 << 22
_CRC_BYTES = 4


class SavedWeights:
    def __init__(self, key: str, tensors: Sequence[Tensor], model: str, format: str) -> None:
        self.path: Path = cache_folder() / WEIGHTS / f"{key}.packed"
        self._tensors = tensors
        self._size = sum(tensor.nbytes for tensor in tensors)
        self._header = json.dumps({"model": model, "format": format}).encode() + b"\n"

    def restore(self, progress: Progress) -> bool:
        """Fill the tensors from the disk cache. Return False if the entry is absent or damaged."""
        staging, crc = bytearray(_PIECE), 0
        staged = torch.frombuffer(staging, dtype=torch.uint8)
        try:
            with (
                self.path.open("rb") as file,
                progress("Loading weights", self._size, "B") as advance,
            ):
                file.readline(_PIECE)
                for piece in self._pieces():
                    window = memoryview(staging)[: len(piece)]
                    if file.readinto(window) != len(piece):
                        return False
                    crc = zlib.crc32(window, crc)
                    piece.copy_(staged[: len(piece)])
                    advance(len(piece))
                if file.read(_CRC_BYTES + 1) != crc.to_bytes(_CRC_BYTES):
                    return False
        except OSError:
            return False
        with suppress(OSError):
            os.utime(self.path)  # Touch the file, since the cache evicts the oldest mtime first.
        return True

    def save(self) -> None:
        """Write the tensors to the disk cache. Errors are ignored: they only slow the next load."""
        with suppress(OSError):
            if not make_room(self._size):
                return
            with replacing(self.path) as file:
                file.write(self._header)
                crc = 0
                for piece in self._pieces():
                    content = piece.cpu().numpy().data
                    crc = zlib.crc32(content, crc)
                    file.write(content)
                file.write(crc.to_bytes(_CRC_BYTES))

    def _pieces(self) -> Iterator[Tensor]:
        for tensor in self._tensors:
            yield from tensor.view(-1).view(torch.uint8).split(_PIECE)
