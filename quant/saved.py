"""The disk cache of weights that were quantized or repacked, so that only the first load is slow.

An entry is a line of JSON that describes it, and then the tensors' bytes in pieces, each with
its CRC-32, so that several threads can read and check them.
"""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from xrun.io.cache import WEIGHTS, cache_folder, make_room
from xrun.io.files import replacing
from xrun.progress import Progress

_PIECE = 1 << 22
_CRC_BYTES = 4
_THREADS, _PIECES_AT_ONCE = 4, 32


class SavedWeights:
    def __init__(self, key: str, tensors: Sequence[Tensor], model: str, format: str) -> None:
        self.path: Path = cache_folder() / WEIGHTS / f"{key}.packed"
        self._tensors = tensors
        self._size = sum(tensor.nbytes for tensor in tensors)
        self._header = json.dumps({"model": model, "format": format}).encode() + b"\n"

    def restore(self, progress: Progress) -> bool:
        """Fill the tensors from the disk cache. Return False if the entry is absent or damaged."""
        pieces = list(self._pieces())
        try:
            with (
                self.path.open("rb") as file,
                progress("Loading weights", self._size, "B") as advance,
                ThreadPoolExecutor(_THREADS) as pool,
            ):
                sizes = (len(piece) + _CRC_BYTES for piece in pieces)
                *offsets, end = accumulate(sizes, initial=len(file.readline(_PIECE)))
                if os.fstat(file.fileno()).st_size != end:
                    return False
                read = partial(_read, file.fileno())
                for first in range(0, len(pieces), _PIECES_AT_ONCE):
                    some = pieces[first : first + _PIECES_AT_ONCE]
                    for piece, staged in zip(
                        some, pool.map(read, some, offsets[first:]), strict=True
                    ):
                        if staged is None:
                            return False
                        if staged is not piece:
                            piece.copy_(staged)
                        advance(len(piece))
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
                for piece in self._pieces():
                    content = piece.cpu().numpy().data
                    file.write(content)
                    file.write(zlib.crc32(content).to_bytes(_CRC_BYTES))

    def _pieces(self) -> Iterator[Tensor]:
        for tensor in self._tensors:
            yield from tensor.view(-1).view(torch.uint8).split(_PIECE)


def _read(descriptor: int, piece: Tensor, offset: int) -> Tensor | None:
    """Read a piece in place if it is on the host, or else into a copy. None if it is damaged."""
    staged = piece if piece.is_cpu else torch.empty_like(piece, device="cpu")
    content, crc = staged.numpy().data, bytearray(_CRC_BYTES)
    count = os.preadv(descriptor, [content, crc], offset)
    is_whole = count == len(content) + _CRC_BYTES and zlib.crc32(content) == int.from_bytes(crc)
    return staged if is_whole else None
