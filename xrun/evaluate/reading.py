"""A text of any length as windows of token ids, with only a piece of it in memory at a time."""

import codecs
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO

from xrun.errors import UsageError
from xrun.io.text import decode_text, wide_encoding
from xrun.prompt.tokenizer import Tokenizer

PIECE_BYTES = 2**16
# Characters on each side of a cut that the tokenizer gets to see. Real tokens are far shorter.
MARGIN = 2048


def read_text(file: IO[bytes], name: str) -> Iterator[str]:
    """Pieces that join to what `decode_text` makes of the whole file."""
    data = _read(file, name)
    wide = wide_encoding(data)
    # This decoder only keeps characters whole. `decode_text` judges and cleans each piece.
    decoder = codecs.getincrementaldecoder(wide or "utf-8")("strict" if wide else "surrogateescape")
    guard = held = ""
    while data:
        following = _read(file, name)
        try:
            text = held + decoder.decode(data, final=not following)
        except UnicodeError:
            raise UsageError(f"{name} is damaged {wide} text. Convert it to UTF-8.") from None
        held = "\r" if following and text.endswith("\r") else ""
        piece = (guard + text.removesuffix(held)).encode(errors="surrogateescape")
        yield decode_text(piece, name, limit=None).removeprefix(guard)
        # Only the file's first bytes can be a byte order mark.
        data, guard = following, "\n"


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[int]:
    """The ids of the joined pieces, with no BOS. Pieces overlap, so that no cut changes a token."""
    backend = tokenizer.transformers.backend_tokenizer
    text, given = "", 0
    for piece in pieces:
        text += piece
        if len(text) < 4 * MARGIN:
            continue
        encoding = backend.encode(text, add_special_tokens=False)
        ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
        cut = bisect_left(starts, len(text) - MARGIN)
        if not given < cut < len(ids):
            continue
        rest = text[starts[bisect_left(starts, len(text) - 2 * MARGIN)] :]
        again = backend.encode(rest, add_special_tokens=False).ids
        # The start of the text can be dropped only if the tokens still to come do not notice.
        if again[cut - len(ids) :] == ids[cut:]:
            yield from ids[given:cut]
            text, given = rest, len(again) - len(ids[cut:])
    yield from backend.encode(text, add_special_tokens=False).ids[given:]


def cut_windows(tokenizer: Tokenizer, tokens: Iterable[int], length: int) -> Iterator[list[int]]:
    """Windows that do not overlap. A model that is used to BOS gets one at the start of each."""
    bos = tokenizer.transformers.bos_token_id
    opening = [bos] if tokenizer.encode("")[:1] == [bos] else []
    remaining = iter(tokens)
    while len(window := [*opening, *islice(remaining, length - len(opening))]) > 1:
        yield window


def _read(file: IO[bytes], name: str) -> bytes:
    try:
        return file.read(PIECE_BYTES)
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check --text.") from error
