"""Harmony, gpt-oss's reply: messages whose headers say whether they are thought, text or a call."""

import re
from collections.abc import Collection, Sequence

from xrun.answer.detokenizer import Detokenizer, Tokens
from xrun.answer.reasoning import Channels, Piece, Tags
from xrun.answer.splitter import Splitter
from xrun.answer.tool_parsers.base import offered_name
from xrun.answer.tool_parsers.harmony import CHANNEL, END, MESSAGE, OPENING, START

_CHANNELS = ("analysis", "commentary", "final")
_BEGINNINGS = ("assistant", "to=", "<|")  # of the first header
_LONGEST_HEADER = 256  # in tokens. Beyond it, the model has left out the tag that ends one.
_WORD = re.compile(r"(to\s?=\s?)?([^\s<>|]+)")
_MARK = re.compile(r"<\|\w+\|>")
# What the model runs on to a tool's name: punctuation, or the header's next word.
_RUN_ON = re.compile(r"(?:commentary|analysis|json|[?!.,:;\]])\Z")
_FIELDS = re.compile(
    r"(?:\s*(?:<\|\w+\|>|to=[\w./-]*|(?:assistant|analysis|commentary|final|json)(?![a-z])))*:?\s*"
)
_NO_TOOLS = ("assistant", "user", "all", *_CHANNELS)  # as recipients
_HEADER_WORDS = (*_NO_TOOLS, "json", "code")


def find_channels(tokenizer: Tokens) -> Tags | None:
    start, channel, message, end = map(tokenizer.token_id, (START, CHANNEL, MESSAGE, END))
    if start is None or channel is None or message is None or end is None:
        return None
    analysis, assistant, final = (
        tokenizer.encode(word, framed=False) for word in ("analysis", "assistant", "final")
    )
    ways = Channels((channel, *analysis, message), (start, *assistant, channel), (*final, message))
    return Tags(channel, end, opened=False, channels=ways)


class ChannelSplitter(Splitter):
    """A call goes on as text, under the one header that its form reads."""

    def __init__(
        self, tokenizer: Tokens, stops: Sequence[str], tools: Collection[str], constrained: bool
    ) -> None:
        """A constraint takes only `END` for the end of a message, so then the splitter does too."""
        super().__init__(tokenizer, stops)
        self._tools, self._constrained = tools, constrained
        self._marks = {tokenizer.token_id(each): each for each in (START, CHANNEL, MESSAGE, END)}
        self._header: list[int] | None = []  # None within a message's text
        self._has_role = False  # The header follows `START`.
        self._opening: str | None = ""  # of the output, until it is known to be a header
        self._detokenizer, self._thinking = Detokenizer(tokenizer), False
        self._spoken: set[bool] = set()  # whether as reasoning
        self._gap = ""  # before the next text, if it follows a message of its kind

    def push(self, token: int) -> list[Piece]:
        mark, header = self._marks.get(token), self._header
        if mark in (START, END) or (mark == CHANNEL and header is None and not self._constrained):
            pieces = self._end_message(token, is_last=False)
            self._header, self._opening = [token] if mark == CHANNEL else [], None
            self._has_role = mark == START
            return pieces
        if header is None:
            text = self._detokenizer.push(token)
            if text or self._thinking or self._tokenizer.piece(token) is not None:
                return self._give(text)
            return self._answer(self._watch_unshown(token, self._detokenizer))
        if mark == MESSAGE:
            return self._begin(self._tokenizer.spell(header))
        header.append(token)
        if self._opening is not None:
            text = self._opening = (self._opening + self._tokenizer.spell([token])).lstrip()
            if text.startswith(_BEGINNINGS):
                self._opening = None
            elif not any(each.startswith(text) for each in _BEGINNINGS):
                return self._begin_unmarked(header, is_last=True)
        return self._begin_unmarked(header, is_last=True) if len(header) > _LONGEST_HEADER else []

    def flush(self, stop_token: int | None = None) -> list[Piece]:
        if self._header and stop_token is None and self._is_only_header(self._header):
            return []
        return self._end_message(stop_token, is_last=True)

    def _is_only_header(self, tokens: list[int]) -> bool:
        """Whether these are a header that a limit has cut, with no text of a message in it."""
        _, text = _split(self._tokenizer.spell(tokens))
        return self._opening is None and not re.search(r"[\s{]", text)

    def _end_message(self, token: int | None, is_last: bool) -> list[Piece]:
        pieces = self._begin_unmarked(self._header, is_last) if self._header else []
        if self._header is not None:
            return pieces
        pieces += self._give(self._detokenizer.flush())
        if self._thinking:
            return pieces
        return pieces + self._answer(self._watch_rest(token, self._detokenizer))

    def _begin_unmarked(self, tokens: list[int], is_last: bool) -> list[Piece]:
        """The model has left out the header, or the tag that ends it."""
        header, text = _split(self._tokenizer.spell(tokens))
        if not (self._has_role or CHANNEL in header or "to=" in header):
            self._begin("")
            self._opening = None
            return [piece for token in tokens for piece in self.push(token)]
        if not (text or "to=" in header):
            return []
        # Words in place of a channel, before another message, are reasoning.
        is_musing = not (is_last or any(channel in header for channel in _CHANNELS))
        pieces = self._begin(f"{header} analysis" if is_musing else header)
        for token in tokens:  # The last may hold a part of a character, which the next completes.
            self._detokenizer.push(token)
        return pieces + self._give(_MARK.sub("", text).removesuffix("\ufffd"))

    def _begin(self, header: str) -> list[Piece]:
        words = _WORD.findall(_MARK.sub(" ", header))
        recipients = [word for to, word in words if to and word not in _NO_TOOLS]
        channels = [x for _, word in words for x in _CHANNELS if word.startswith(x)]
        others = [word for _, word in words if word not in _HEADER_WORDS]
        # A lone name in place of a channel, or beside the channel of calls, needs no `to=`.
        is_lone_name = len(others) == 1 and not {"analysis", "final"} & set(channels)
        function = self._function(recipients or (others if is_lone_name else []))
        # What it says to a tool of its own, which nobody runs, is no answer.
        self._thinking = not function and (bool(recipients) or channels[-1:] == ["analysis"])
        self._header, self._detokenizer = None, Detokenizer(self._tokenizer)
        self._gap = "\n\n" if self._thinking in self._spoken and not function else ""
        self.reasoned |= self._thinking
        return self._answer(f"{OPENING}{function}{MESSAGE}") if function else []

    def _function(self, words: Sequence[str]) -> str | None:
        """The function that a header names, even if it is not offered."""
        for word in words:
            for name in (word, _RUN_ON.sub("", word)):
                if offered := offered_name(name, self._tools):
                    return offered
        named = (x.removeprefix("functions.") for x in words if x.startswith("functions."))
        return next(named, None)

    def _give(self, text: str) -> list[Piece]:
        if not text:
            return []
        text, self._gap = self._gap + text, ""
        self._spoken.add(self._thinking)
        return (
            [Piece(text, is_reasoning=True)] if self._thinking else self._answer(self._watch(text))
        )

    def _answer(self, text: str) -> list[Piece]:
        return [Piece(text, is_reasoning=False)] if text else []


def _split(text: str) -> tuple[str, str]:
    """The fields of a header at the start of the text, and the rest."""
    fields = _FIELDS.match(text)
    end = fields.end() if fields else 0
    return text[:end], text[end:]
