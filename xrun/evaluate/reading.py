"""Reads a text of any length as windows of token ids, holding only a piece in memory at a time."""

import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO

from xrun.errors import UsageError
from xrun.io.text import CHUNK_BYTES, UTF_8, decode_stream
from xrun.prompt.tokenizer import Tokenizer

PIECE_CHARACTERS = 2**16
# Matches a text up to its last space between two words, where it can be split without changing its
# tokens. With no such space, it matches as much as it can without splitting a CRLF.
_HEAD = re.compile(r".*\w(?= \w)|.*(?!(?<=\r)(?:\n|\Z))", re.DOTALL)


def read_text(file: IO[bytes], name: str, encoding: str = UTF_8) -> Iterator[str]:
    """Yield the text in pieces that can be tokenized separately, with CRLF turned into LF."""
    text = ""
    try:
        for piece in decode_stream(iter(partial(file.read, CHUNK_BYTES), b""), name, encoding):
            head = _HEAD.match(text) if len(text) > PIECE_CHARACTERS else None
            if head:
                yield head[0].replace("\r\n", "\n")
                text = text[head.end() :]
            text += piece
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}. Check --text.") from error
    yield text.replace("\r\n", "\n")


def encode_pieces(tokenizer: Tokenizer, texts: Iterable[str]) -> Iterator[int]:
    """Tokenize consecutive pieces of a text, and yield their token ids without BOS."""
    backend = tokenizer.backend
    for number, text in enumerate(texts):
        # Some tokenizers prepend a space to any text. To keep that out of later pieces, tokenize
        # them after a dummy word and drop that word's tokens.
        lead = "a" if number and text.startswith(" ") else ""
        dropped = len(backend.encode(lead, add_special_tokens=False))
        yield from backend.encode(lead + text, add_special_tokens=False).ids[dropped:]


def cut_windows(tokenizer: Tokenizer, tokens: Iterable[int], length: int) -> Iterator[list[int]]:
    """Yield non-overlapping token windows. Each starts with BOS if the tokenizer adds one."""
    bos = tokenizer.special_id("bos_token")
    opening = [bos] if bos is not None and tokenizer.encode("")[:1] == [bos] else []
    remaining = iter(tokens)
    while len(window := [*opening, *islice(remaining, length - len(opening))]) > 1:
        yield window
