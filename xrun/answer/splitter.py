"""Tells a model's reasoning from its answer, wherever the reasoning opens."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from xrun.answer.detokenizer import Detokenizer, Tokens
from xrun.answer.reasoning import Piece, Tags
from xrun.answer.stops import StopStrings

_SENTENCE_ENDS = ("\n", ".", "!", "?", "…", "。", "\uff01", "\uff1f")
_THOUGHT_STARTS = {*"\n*#[(\ufffd"}  # beside letters and digits. The last is a part of one.


class Splitter(ABC):
    """Turns tokens into pieces of reasoning and of the answer, which stop strings can end."""

    def __init__(self, tokenizer: Tokens, stops: Sequence[str]) -> None:
        self.reasoned, self.may_stop = False, True
        self._tokenizer, self._stops = tokenizer, StopStrings(stops)

    @property
    def stopped(self) -> bool:
        """Whether the answer has met a stop string."""
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @abstractmethod
    def push(self, token: int) -> list[Piece]: ...

    @abstractmethod
    def flush(self, stop_token: int | None = None) -> list[Piece]:
        """Return what is left. `stop_token` ended the output, and is no part of its text."""

    def _watch(self, text: str) -> str:
        return self._stops.push(text) if self.may_stop else text

    def _watch_unshown(self, token: int | None, detokenizer: Detokenizer) -> str:
        """A token that leaves no text may still be a part of a stop string."""
        control = "" if token is None else self._tokenizer.spell([token])
        if not (self.may_stop and self._stops.names(control)):
            return ""
        return self._stops.push(detokenizer.flush()) + self._stops.push_control(control)

    def _watch_rest(self, stop_token: int | None, detokenizer: Detokenizer) -> str:
        text = self._watch(detokenizer.flush())
        if stop_token is not None and self._tokenizer.piece(stop_token) is None:
            text += self._watch_unshown(stop_token, detokenizer)
        return text + self._stops.flush()


class TagSplitter(Splitter):
    """For reasoning between two tags. The line breaks around them are the template's layout.

    An opening tag before the answer opens reasoning. So does a later one, unless the answer only
    quotes it. Where that is in doubt, the tokens wait for a closing tag, which settles it.
    """

    def __init__(
        self,
        tokenizer: Tokens,
        stops: Sequence[str],
        tags: Tags | None,
        call_tags: Sequence[str] = (),
        in_argument: Callable[[], bool] = bool,
    ) -> None:
        super().__init__(tokenizer, stops)
        self._tags, self._call_tags, self._in_argument = tags, call_tags, in_argument
        self._answer = Detokenizer(tokenizer, call_tags)
        self._thought: _Thought | None = None
        self._has_thought = self._has_answered = False
        self._gap = ""  # before the next reasoning, if there was some earlier
        self._space: list[str] = []  # before the answer, where a tag may yet follow
        self._skips_breaks = False
        self._ending, self._in_code = "", False  # of the answer: its last character but spaces
        self._after_word = False  # The answer ends with a word and a space.
        self._in_string = False  # Its last line has opened a double quote.
        self._doubtful: list[int] | None = None  # tokens that may be reasoning
        self._looks_thought = False  # They start as reasoning does.
        if tags and tags.opened:
            self._open(tags)
        elif tags and tags.label:  # Gemma 4 may write its label without the tag.
            self._doubtful = []

    def push(self, token: int) -> list[Piece]:
        tags = self._tags
        if tags and self._doubtful is not None:
            return self._push_doubtful(tags, self._doubtful, token)
        if tags and self._thought:
            if token != tags.closing:
                return self._reason(self._thought.push(token))
            return self._close(self._thought) + self._say(self._watch_unshown(token, self._answer))
        if tags and token == tags.opening and not self._is_quoted(token):
            pieces = self._say(self._watch_unshown(token, self._answer))
            if self._has_answered and self._tokenizer.piece(token) is not None:
                self._doubtful = [token]
            elif not self.stopped:
                self._open(tags)
            return pieces
        return self._push_answer(token)

    def flush(self, stop_token: int | None = None) -> list[Piece]:
        # Reasoning that a limit cuts has no closing tag either.
        pieces = self._settle(is_reasoning=self._looks_thought and stop_token is None)
        if self._thought:
            pieces, stop_token = pieces + self._close(self._thought), None
        pieces += self._push_text(self._answer.flush())  # Its line breaks may be layout, too.
        return pieces + self._say(self._watch_rest(stop_token, self._answer), last=True)

    def _is_quoted(self, token: int) -> bool:
        """A control token is hardly ever text, so it takes a backtick right before it."""
        if self._in_argument():
            return True
        if self._tokenizer.piece(token) is None:
            return self._in_code and self._ending == "`"
        return self._in_code

    def _push_doubtful(self, tags: Tags, tokens: list[int], token: int) -> list[Piece]:
        if token == tags.closing:
            is_reasoning = self._looks_thought or self._is_empty(tags, tokens)
            return self._settle(is_reasoning) + self.push(token)
        if token == tags.opening and not self._looks_thought:
            return self._settle(is_reasoning=False) + self.push(token)
        tokens.append(token)
        if self._looks_thought:
            return []
        text = self._tokenizer.spell(tokens)
        if tokens[0] == tags.opening:
            first = text.removeprefix(self._tokenizer.spell(tokens[:1]))[:1]
            self._looks_thought = self._starts_thought(first)
        elif text.startswith(tags.label):
            self._looks_thought = True
        elif tags.label.startswith(text) and len(tokens) < len(tags.label):
            return []
        return [] if self._looks_thought else self._settle(is_reasoning=False)

    def _starts_thought(self, first: str) -> bool:
        """Whether a late tag with this character after it opens reasoning, or is only spoken of."""
        if self._after_word or self._in_string:  # as in: Write <think>your steps</think> first.
            return first == "\n"
        return first.isalnum() or first in _THOUGHT_STARTS

    def _is_empty(self, tags: Tags, tokens: list[int]) -> bool:
        """Whether these tokens and a closing tag are reasoning with nothing in it."""
        if tokens == [tags.opening]:
            return self._ending in _SENTENCE_ENDS
        return self._tokenizer.spell(tokens) == tags.label.strip()

    def _settle(self, is_reasoning: bool) -> list[Piece]:
        tokens, self._doubtful, self._looks_thought = self._doubtful or [], None, False
        if is_reasoning and self._tags:
            self._open(self._tags)
        push = self.push if is_reasoning else self._push_answer
        return [piece for token in tokens for piece in push(token)]

    def _open(self, tags: Tags) -> None:
        self.reasoned = True
        self._thought = _Thought(Detokenizer(self._tokenizer, self._call_tags), tags)
        self._gap = "\n\n" if self._has_thought else ""
        if not self._has_answered:
            self._space.clear()
            self._stops.drop_held()
            self._answer = Detokenizer(self._tokenizer, self._call_tags)

    def _close(self, thought: "_Thought") -> list[Piece]:
        pieces, self._thought = self._reason(thought.flush()), None
        self._skips_breaks = not self._has_answered or self._ending == "\n"
        return pieces

    def _reason(self, text: str) -> list[Piece]:
        if not text:
            return []
        text, self._gap, self._has_thought = self._gap + text, "", True
        return [Piece(text, is_reasoning=True)]

    def _push_answer(self, token: int) -> list[Piece]:
        text, tags = self._answer.push(token), self._tags
        if text or self._tokenizer.piece(token) is not None:
            return self._push_text(text)
        if tags and token in (tags.opening, tags.closing) and self._is_quoted(token):
            return self._push_text(self._answer.flush() + self._tokenizer.spell([token]))
        return self._say(self._watch_unshown(token, self._answer))

    def _push_text(self, text: str) -> list[Piece]:
        if self._skips_breaks:
            text = text.lstrip("\n")
            self._skips_breaks = not text
        self._ending = text.rstrip(" ")[-1:] or self._ending
        if text:
            self._after_word = self._ending.isalnum() and text.endswith(" ")
        _, line_break, line = text.rpartition("\n")
        self._in_string = (self._in_string and not line_break) ^ (line.count('"') % 2 == 1)
        self._in_code ^= text.count("`") % 2 == 1
        self._has_answered = self._has_answered or bool(text.strip())
        return self._say(self._watch(text))

    def _say(self, text: str, last: bool = False) -> list[Piece]:
        self._space.append(text)
        if self._tags and not (self._has_answered or last or self.stopped):
            return []
        text, self._space = "".join(self._space), []
        return [Piece(text, is_reasoning=False)] if text else []


class _Thought:
    """The text of one stretch of reasoning, without its label and the line breaks at its ends."""

    def __init__(self, detokenizer: Detokenizer, tags: Tags) -> None:
        self._detokenizer, self._opening, self._label = detokenizer, tags.opening, tags.label
        self._unsure = ""  # text that may be the start of the label
        self._started, self._breaks = False, 0

    def push(self, token: int) -> str:
        if token == self._opening and not self._started:  # It may repeat the prompt's tag.
            return ""
        return self._trim(self._detokenizer.push(token))

    def flush(self) -> str:
        return self._trim(self._detokenizer.flush())

    def _trim(self, text: str) -> str:
        if self._label:
            text, self._unsure = self._unsure + text, ""
            if self._label.startswith(text):
                self._unsure = text
                return ""
            text, self._label = text.removeprefix(self._label), ""
        if not self._started:
            text = text.lstrip("\n")
            self._started = bool(text)
        certain = text.rstrip("\n")
        if not certain:
            self._breaks += len(text)
            return ""
        before, self._breaks = "\n" * self._breaks, len(text) - len(certain)
        return before + certain
