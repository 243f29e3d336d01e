"""Breaks text between words as it arrives, where a terminal would break it within one."""

import re
import unicodedata

_PIECE = re.compile(r"\n|[^\S\n]+|\S+")


class WordWrapper:
    """A word is held back until it ends. With no `columns`, text passes as it is."""

    def __init__(self, columns: int) -> None:
        self._columns, self._at = columns, 0
        self._gap = self._word = ""

    def add(self, text: str) -> str:
        if not self._columns:
            return text
        shown = ""
        for piece in _PIECE.findall(text):
            if piece == "\n":
                shown += self.end() + piece
                self._at = 0
            elif piece.isspace():
                shown += self.end() if self._word else ""
                self._gap += piece
            else:
                self._word += piece
                if _width(self._word) >= self._columns // 2 and not self._word.isascii():
                    shown += self.end()  # Chinese has no spaces to wait for.
        return shown

    def end(self) -> str:
        """What is held back."""
        gap, word, self._gap, self._word = self._gap, self._word, "", ""
        if word and gap and self._at and self._at + _width(gap + word) > self._columns:
            gap, self._at = "\n", -1
        self._at += _width(gap + word)
        if self._at > self._columns:  # The terminal breaks a word that fills a line.
            self._at %= self._columns
        return gap + word


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
