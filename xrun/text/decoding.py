"""Bytes as people save them, turned into clean text."""

import codecs
import re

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


def decode_text(data: bytes, name: str, *, limit: int | None = MAX_TEXT_BYTES) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, with no byte order mark and with \\n line ends.

    The locale plays no part. `name` says in errors where the bytes came from.
    """
    if limit is not None and len(data) > limit:
        raise UsageError(
            f"{name} holds more than {limit / 2**20:g} MiB of text. "
            "Pass a part of it, for example with `head -c 100000`."
        )
    if encoding := wide_encoding(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            raise _binary(name) from None
    else:
        text = _decode_narrow(data)
    sample = text[:_SAMPLE]
    if "\0" in text or len(_CONTROLS.findall(sample)) > max(2, len(sample) // 20):
        raise _binary(name)
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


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


def _decode_narrow(data: bytes) -> str:
    """UTF-8, with each byte that is not UTF-8 read as Windows-1252, since logs mix the two."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        strays = {
            0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(128, 256)
        }
        return data.decode(errors="surrogateescape").translate(strays)


def _binary(name: str) -> UsageError:
    return UsageError(f"{name} holds binary data, not text. Convert it to UTF-8 text first.")
