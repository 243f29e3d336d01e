"""Bytes turned into text, never by a guess: UTF-8, or as a byte order mark or --encoding says."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from xrun.errors import UsageError
from xrun.fields import setting

# About two million tokens: beyond any context, and little enough to refuse an endless pipe at once.
MAX_TEXT_BYTES = 8 * 2**20
CHUNK_BYTES = 2**18
UTF_8 = "utf-8"

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: UTF_8,
}
# Python's stream decoders of these names insist on a mark. Without one, Windows means these.
_UNMARKED = {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": UTF_8}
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
_HEAD_BYTES = 8  # enough for each mark and format above
_SAVE_AGAIN = " Correct that line, or save the text as UTF-8."
_NAME_IT = (
    "\nName its encoding, as in --encoding cp1252 (Western), cp1250 (Central European), cp1251 "
    '(Cyrillic) or cp932 (Japanese), or save it as UTF-8: "CSV UTF-8" in Excel.'
)

_STOP_AT_FAULT = "xrun.stop_at_fault"
_FAULT = re.compile("[\ud800-\udfff]")
_FAULT_OR_NUL = re.compile("[\0\ud800-\udfff]")


def _stop_at_fault(error: UnicodeError) -> tuple[str, int]:
    """End the text with the bad byte as a surrogate, so that the lines before it can be counted."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), len(error.object)


codecs.register_error(_STOP_AT_FAULT, _stop_at_fault)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    encoding: str = setting(
        UTF_8, "The encoding of piped text and input files, unless they have a byte order mark."
    )

    def __post_init__(self) -> None:
        try:
            b"text".decode(self.encoding, _STOP_AT_FAULT)
        except (LookupError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding[:40]!r} is not a text encoding. "
                "Name one such as utf-8, cp1252, cp1251, cp932 or utf-16-le."
            ) from None


def decode_stream(
    chunks: Iterable[bytes],
    name: str,
    encoding: str | None = UTF_8,
    *,
    marks: bool = True,
    allow_nul: bool = False,
) -> Iterator[str]:
    """Text as it arrives, up to a bad byte or a NUL, which raises. Line ends stay as they are.

    `encoding` is the value of --encoding, or None for UTF-8 where that option does not apply.
    With `marks`, a byte order mark wins over it. `name` says in errors where the bytes came from.
    """
    rest, head = iter(chunks), b""
    while len(head) < _HEAD_BYTES and (chunk := next(rest, None)) is not None:
        head += chunk
    _refuse_known_formats(head, name)
    codec = codecs.lookup(encoding or UTF_8).name
    codec, fix = _UNMARKED.get(codec, codec), _NAME_IT if encoding else _SAVE_AGAIN
    for mark in _MARKS if marks else [codecs.BOM_UTF8]:
        if head.startswith(mark):
            head, codec, fix = head.removeprefix(mark), _MARKS[mark], _SAVE_AGAIN
            break
    line, previous = 1, ""
    for text in codecs.iterdecode(itertools.chain([head], rest), codec, _STOP_AT_FAULT):
        fault = (_FAULT if allow_nul else _FAULT_OR_NUL).search(text)
        good = text[: fault.start()] if fault else text
        line += good.count("\n") + good.count("\r") - (previous[-1:] + good).count("\r\n")
        previous = good
        if good:
            yield good
        if fault and fault[0] == "\0":
            raise binary_error(name, f": line {line} has a NUL")
        if fault:
            byte = f"the byte 0x{ord(fault[0]) & 0xFF:02X}"
            raise UsageError(f"{name} is not valid {codec.upper()}: line {line} has {byte}.{fix}")


def decode_text(
    data: bytes, name: str, encoding: str | None = UTF_8, *, limit: int | None = MAX_TEXT_BYTES
) -> str:
    """All of a pipe or an input file, with \\n line ends. The locale plays no part."""
    _refuse_over(limit, data, name)
    return _whole(decode_stream([data], name, encoding))


def decode_utf8(data: bytes, name: str, *, limit: int | None = None) -> str:
    """What is UTF-8 alone: a request's body, an argument, or one of xrun's own files."""
    _refuse_over(limit, data, name)
    return _whole(decode_stream([data], name, None, marks=False))


def read_text_file(
    path: Path, name: str, encoding: str | None = UTF_8, *, limit: int = MAX_TEXT_BYTES
) -> str:
    return decode_text(read_bytes(path, name, limit + 1), name, encoding, limit=limit)


def read_bytes(path: Path, name: str, count: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check the path.") from error


def binary_error(name: str, place: str = "") -> UsageError:
    return UsageError(
        f"{name} holds binary data, not text, or is UTF-16 with no byte order mark{place}. "
        "Convert it to UTF-8 text first, or give UTF-16 input --encoding utf-16."
    )


def _whole(texts: Iterable[str]) -> str:
    return "".join(texts).replace("\r\n", "\n")


def _refuse_over(limit: int | None, data: bytes, name: str) -> None:
    if limit is not None and len(data) > limit:
        raise UsageError(
            f"{name} holds more than {limit / 2**20:g} MiB of text. "
            "Pass a part of it, for example with `head -n 1000`."
        )


def _refuse_known_formats(data: bytes, name: str) -> None:
    for start, kind, fix in _FORMATS:
        if data.startswith(start):
            raise UsageError(f"{name} holds binary data ({kind}), not text. {fix}")
