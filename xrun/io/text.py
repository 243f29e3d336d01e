"""Bytes as people save them, turned into clean text."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from xrun.errors import UsageError

# About two million tokens: beyond any context, and little enough to refuse an endless pipe at once.
MAX_TEXT_BYTES = 8 * 2**20

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Logs hold bells, backspaces, form feeds and escapes, so those do not count.
_CONTROLS = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_SAMPLE = 4096
_STRAYS = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)}
_STRAY = re.compile("[\udc80-\udcff]")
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
            "Pass a part of it, for example with `head -c 100000`."
        )
    _refuse_known_formats(data, name)
    if encoding := wide_encoding(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            raise _binary(name) from None
    else:
        text = _mend(data.decode(errors="surrogateescape"))
    if _looks_binary(text):
        raise _binary(name)
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def read_text_file(path: Path, name: str, *, limit: int = MAX_TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(limit + 1), name, limit=limit)
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check the path.") from error


def decode_json_chunks(chunks: Iterator[bytes], name: str) -> Iterator[str]:
    """Decode a stream of JSON in the same encodings, as it arrives. Line ends stay as they are."""
    head = b""
    while len(head) < 8 and (chunk := next(chunks, None)) is not None:
        head += chunk
    _refuse_known_formats(head, name)
    wide = wide_encoding(head)
    errors = "surrogatepass" if wide else "surrogateescape"
    decoder = codecs.getincrementaldecoder(wide or "utf-8-sig")(errors)
    try:
        start = decoder.decode(head)
        # In what begins as JSON, a stray NUL spoils only its own row.
        if not start.lstrip().startswith(('{"', "[{")) and _looks_binary(start[:_SAMPLE]):
            raise _binary(name)
        for text in itertools.chain([start], map(decoder.decode, chunks)):
            yield text if wide else _mend(text)
        yield _mend(decoder.decode(b"", final=True))
    except UnicodeDecodeError:
        raise UsageError(f"{name} is damaged {wide}. Save it again, as UTF-8.") from None


def wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in most of the odd bytes, or of the even ones.
    sample = data[:_SAMPLE]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(1, len(sample) // 4, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _mend(text: str) -> str:
    """Read each byte that was not UTF-8 as Windows-1252, since logs mix the two."""
    return text.translate(_STRAYS) if not text.isascii() and _STRAY.search(text) else text


def _looks_binary(text: str) -> bool:
    sample = text[:_SAMPLE]
    return "\0" in text or len(_CONTROLS.findall(sample)) > max(2, len(sample) // 20)


def _refuse_known_formats(data: bytes, name: str) -> None:
    for start, kind, fix in _FORMATS:
        if data.startswith(start):
            raise UsageError(f"{name} holds binary data ({kind}), not text. {fix}")


def _binary(name: str) -> UsageError:
    return UsageError(f"{name} holds binary data, not text. Convert it to UTF-8 text first.")
