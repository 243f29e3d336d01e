"""Tokens to text, one at a time, so that the pieces add up to one whole decode."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_UNFINISHED = "\ufffd"  # What the first bytes of a character decode to.
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Tokens(Protocol):
    """What reading an answer needs of the tokenizer."""

    name: str
    transformers: Any

    def decode(self, tokens: Iterable[int]) -> str: ...
    def encode(self, text: str, context: int | None = None, framed: bool = True) -> list[int]: ...
    def spell(self, tokens: Iterable[int]) -> str: ...
    def piece(self, token: int) -> str | None: ...
    def token_id(self, spelling: str) -> int | None: ...
    def template_reads(self, variable: str) -> bool: ...


class Detokenizer:
    """Decodes a short window, since a token's text can depend on the tokens before it.

    tokenizers' DecodeStream raises, or gives other text, when a run of byte tokens is not UTF-8.
    """

    def __init__(self, tokenizer: Tokens, tags: Sequence[str] = ()) -> None:
        """`tags` are spelt out even where the tokenizer calls them special."""
        self._tokenizer = tokenizer
        self._tags = {tokenizer.token_id(tag): tag for tag in tags}
        self._context: list[int] = []  # Tokens whose text is all given out.
        self._open: list[int] = []
        self._given = 0  # Characters of the window that are given out.

    def push(self, token: int) -> str:
        """Return the text that this token makes certain."""
        piece = self._tokenizer.piece(token)
        if piece is None and token in self._tags:
            text = self.flush() + self._tags[token]
            self._context, self._open, self._given = [], [], 0
            return text
        if piece is None:
            return ""
        self._open.append(token)
        if _BYTE_TOKEN.fullmatch(piece):
            # SentencePiece decodes a run of bytes as a whole: one bad byte changes all before it.
            return ""
        window = self._tokenizer.decode(self._context + self._open)
        text = window.removesuffix(_UNFINISHED)[self._given :]
        self._given += len(text)
        if not window.endswith(_UNFINISHED):
            self._context, self._open = self._open, []
            self._given = len(self._tokenizer.decode(self._context))
        elif len(self._open) > _LONGEST_CHARACTER:
            # Bytes that never make a character would grow the window without end.
            self._context, self._open = [], self._open[-_LONGEST_CHARACTER:]
            self._given = len(self._tokenizer.decode(self._open)) - len(_UNFINISHED)
        return text

    def flush(self) -> str:
        """Return what is left, once no token will continue it."""
        text = self._tokenizer.decode(self._context + self._open)[self._given :]
        self._open, self._given = [], len(self._tokenizer.decode(self._context))
        return text
