"""Bytes as people save them, turned into clean text."""

import codecs
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from xrun.errors import UsageError

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

# About two million tokens: beyond any context, and little enough to refuse an endless pipe at once.
MAX_TEXT_BYTES = 8 * 2**20
CHUNK_BYTES = 2**18

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # the likeliest first
# What people most often pass by mistake: how it begins, its name and the fix.
_FORMATS = (
    (b"%PDF-", "a PDF", "Extract its text, for example with `pdftotext FILE -`."),
    (b"\x1f\x8b", "gzip", "Unpack it with `zcat`."),
    (b"\x28\xb5\x2f\xfd", "zstd", "Unpack it with `zstdcat`."),
    (b"PK\x03\x04", "a zip or Office file", "Unpack it, or export it as text."),
    (b"PAR1\x15", "Parquet", "Export it as JSON Lines."),
    (b"\x89PNG", "a PNG image", "Give it with --image FILE, or --image /dev/stdin."),
    (b"\xff\xd8\xff", "a JPEG image", "Give it with --image FILE, or --image /dev/stdin."),
)


def decode_text(data: bytes, name: str, *, limit: int | None = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with no byte order mark and with \\n line ends.

    The locale plays no part. `name` says in errors where the bytes came from.
    """
    if limit is not None and len(data) > limit:
        raise UsageError(
            f"{name} holds more than {limit / 2**20:g} MiB of text. "
            "Pass a part of it, for example with `head -n 1000`."
        )
    _refuse_known_formats(data, name)
    return decode_piece(data, name).replace("\r\n", "\n")


def decode_piece(data: bytes, name: str) -> str:
    """Any run of whole characters, such as a line. Line ends stay as they are."""
    if (match := _match(data)) is None or "\0" in str(match):
        raise binary_error(name)
    return str(match).removeprefix("\ufeff")


def read_text_file(path: Path, name: str, *, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(limit + 1), name, limit=limit)
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check the path.") from error


def pieces(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """A stream as it arrives, cut between characters. UTF-16 and UTF-32 come out as UTF-8."""
    head = b""
    while len(head) < 8 and (chunk := next(chunks, None)) is not None:
        head += chunk
    _refuse_known_formats(head, name)
    mark = _match(head[:4])
    encoding = mark.encoding if mark and mark.bom else "utf_8"
    try:
        for text in codecs.iterdecode(itertools.chain([head], chunks), encoding, "surrogateescape"):
            yield text.encode(errors="surrogateescape")
    except UnicodeError:
        raise UsageError(f"{name} is damaged text. Save it again, as UTF-8.") from None


def _match(data: bytes) -> "CharsetMatch | None":
    import charset_normalizer  # Nearly all text is UTF-8, and need not wait for it.

    # Our order decides, so the library need not score. Its own pick spoils UTF-8 like ¯\_(ツ)_/¯.
    matches = charset_normalizer.from_bytes(
        data,
        cp_isolation=_ENCODINGS,
        threshold=math.inf,
        steps=1,
        chunk_size=16,
        preemptive_behaviour=False,  # A text may quote `charset=`.
    )
    return min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)


def _refuse_known_formats(data: bytes, name: str) -> None:
    for start, kind, fix in _FORMATS:
        if data.startswith(start):
            raise UsageError(f"{name} holds binary data ({kind}), not text. {fix}")


def binary_error(name: str) -> UsageError:
    cause = f"{name} holds binary data, not text, or is UTF-16 with no byte order mark."
    return UsageError(f"{cause} Convert it to UTF-8 text first.")
