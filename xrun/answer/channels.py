"""Harmony, gpt-oss's reply: messages whose headers say whether they are thought, text or a call."""

import re
from collections.abc import Sequence

from xrun.answer.detokenizer import Detokenizer, StopStrings, Tokens
from xrun.answer.forms.harmony import CHANNEL, END, MESSAGE, OPENING, START
from xrun.answer.reasoning import Channels, Piece, Tags

_BEGINNINGS = ("assistant", "to=", "<|")  # of a header
_FIELD = r"\s*([^\s<]+)"


def find_channels(tokenizer: Tokens) -> Tags | None:
    start, channel, message, end = map(tokenizer.token_id, (START, CHANNEL, MESSAGE, END))
    if start is None or channel is None or message is None or end is None:
        return None
    analysis, assistant, final = (
        tokenizer.encode(word, framed=False) for word in ("analysis", "assistant", "final")
    )
    ways = Channels((channel, *analysis, message), (start, *assistant, channel), (*final, message))
    return Tags(channel, end, opened=False, channels=ways)


class ChannelSplitter:
    """As `Splitter`. A call goes on as text, under the one header that its form reads."""

    def __init__(self, tokenizer: Tokens, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, StopStrings(stops)
        self._marks = {tokenizer.token_id(each): each for each in (START, MESSAGE, END)}
        self._header: list[int] | None = []  # None within a message's text
        self._detokenizer, self._thinking = Detokenizer(tokenizer), False
        self._spoken: set[bool] = set()  # whether as reasoning
        self._gap = ""  # before the next text, if it follows a message of its kind
        self.reasoned, self.may_stop = False, True

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def push(self, token: int) -> list[Piece]:
        mark = self._marks.get(token)
        if mark in (START, END):
            pieces, self._header = self.flush(), []
            return pieces
        if self._header is None:
            return self._give(self._detokenizer.push(token))
        if mark == MESSAGE:
            return self._begin(self._tokenizer.spell(self._header))
        tokens = self._header = [*self._header, token]
        text = self._tokenizer.spell(tokens).lstrip()
        if any(text.startswith(each) or each.startswith(text) for each in _BEGINNINGS):
            return []
        self._begin("")  # The model has left the header out.
        return [piece for each in tokens for piece in self.push(each)]

    def flush(self) -> list[Piece]:
        return [] if self._header is not None else self._give(self._detokenizer.flush(), last=True)

    def _begin(self, header: str) -> list[Piece]:
        channel, recipient = (re.search(x + _FIELD, header) for x in (re.escape(CHANNEL), "to="))
        function = recipient and recipient[1].startswith("functions.") and recipient[1][10:]
        # What it says to a tool of its own, which nobody runs, is no answer.
        self._thinking = not function and bool(recipient or (channel and channel[1] == "analysis"))
        self._header, self._detokenizer = None, Detokenizer(self._tokenizer)
        self._gap = "\n\n" * (self._thinking in self._spoken and not function)
        self.reasoned |= self._thinking
        return self._give(f"{OPENING}{function}{MESSAGE}") if function else []

    def _give(self, text: str, last: bool = False) -> list[Piece]:
        if text:
            text, self._gap = self._gap + text, ""
            self._spoken.add(self._thinking)
        if not self._thinking:
            text = self._stops.push(text) if self.may_stop else text
            text += self._stops.flush() if last else ""
        return [Piece(text, self._thinking)] if text else []
