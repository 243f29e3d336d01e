"""A text of any length as windows of token ids, with only a piece of it in memory at a time."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO

from xrun.errors import UsageError
from xrun.io.text import CHUNK_BYTES, UTF_8, decode_stream
from xrun.prompt.tokenizer import Tokenizer

PIECE_CHARACTERS = 2**16
# No token spans the gap between two words. With no gap, anywhere but inside CRLF.
_HEAD = re.compile(r".*\w(?= \w)|.*(?!(?<=\r)(?:\n|\Z))", re.DOTALL)


def read_text(file: IO[bytes], name: str, encoding: str = UTF_8) -> Iterator[str]:
    """Pieces that end between two words, where the text has any, and with \\n line ends."""
    text = ""
    try:
        for piece in decode_stream(iter(partial(file.read, CHUNK_BYTES), b""), name, encoding):
            if len(text) > PIECE_CHARACTERS and (head := _HEAD.match(text)):
                yield head[0].replace("\r\n", "\n")
                text = text[head.end() :]
            text += piece
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check --text.") from error
    yield text.replace("\r\n", "\n")


def encode_pieces(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[int]:
    """The ids of the pieces, with no BOS."""
    backend = tokenizer.transformers.backend_tokenizer
    for number, text in enumerate(texts):
        # Some tokenizers put a space before any text. A word in front takes it, and is dropped.
        lead = "a" if number and text.startswith(" ") else ""
        dropped = len(backend.encode(lead, add_special_tokens=False))
        yield from backend.encode(lead + text, add_special_tokens=False).ids[dropped:]


def cut_windows(tokenizer: Tokenizer, tokens: Iterable[int], length: int) -> Iterator[list[int]]:
    """Windows that do not overlap. A model that is used to BOS gets one at the start of each."""
    bos = tokenizer.transformers.bos_token_id
    opening = [bos] if tokenizer.encode("")[:1] == [bos] else []
    remaining = iter(tokens)
    while len(window := [*opening, *islice(remaining, length - len(opening))]) > 1:
        yield window
