"""Tells a model's reasoning from its answer. The tags count only as tokens, never as text."""

from collections.abc import Sequence
from typing import NamedTuple

from xrun.answer.detokenizer import Detokenizer, StopStrings, Tokens

_GEMMA, _GEMMA_LABEL = ("<|channel>", "<channel|>"), "thought\n"
# Each pair of tags, and whether a model ends its last line of reasoning before the second.
_PAIRS = {_GEMMA: True, ("<think>", "</think>"): True, ("[THINK]", "[/THINK]"): False}
_LINE_BREAKS = ("Ċ", "<0x0A>", "\n")  # as the kinds of vocabulary spell one


class Piece(NamedTuple):
    text: str
    is_reasoning: bool


class Channels(NamedTuple):
    """The tokens of Harmony's headers."""

    to_analysis: tuple[int, ...]  # from the start of the answer
    to_channel: tuple[int, ...]  # from the end of a message
    to_final: tuple[int, ...]  # from there


class Tags(NamedTuple):
    opening: int
    closing: int
    opened: bool  # The prompt has the opening tag, so the output starts as reasoning.
    line_break: int | None = None  # if the model writes one before the closing tag
    label: str = ""  # what follows the opening tag, and is no part of the reasoning
    channels: Channels | None = None


def find_tags(tokenizer: Tokens, prompt: Sequence[int], boundary: int) -> Tags | None:
    """None for a model without the tags. The assistant's turn starts at `boundary`."""
    for pair in _PAIRS:
        opening, closing = map(tokenizer.token_id, pair)
        if opening is not None and closing is not None:
            break
    else:
        return None
    last = next((at for at in reversed(range(len(prompt))) if prompt[at] in (opening, closing)), -1)
    # An earlier answer may hold a stray tag. Some templates open the turn without being asked to.
    opened = (
        last >= 0
        and prompt[last] == opening
        and (last >= boundary or not tokenizer.decode(prompt[last + 1 :]).strip())
    )
    breaks = map(tokenizer.token_id, _LINE_BREAKS if _PAIRS[pair] else ())
    spelt = (x for x in breaks if x is not None and tokenizer.decode([x]) == "\n")
    return Tags(opening, closing, opened, next(spelt, None), _GEMMA_LABEL * (pair == _GEMMA))


def may_reason(tokenizer: Tokens, tags: Tags, turn: Sequence[int]) -> bool:
    """`turn` is the start of the answer that the prompt holds.

    Some models have the tags in their vocabulary, but were never taught to use them.
    """
    taught = any(tokenizer.template_reads(closing) for _, closing in _PAIRS)
    return tags.opened or bool(tags.channels) or (tags.closing not in turn and taught)


class Splitter:
    """Turns tokens into pieces. Reasoning comes first or not at all; a later tag is plain text.

    The line breaks around the tags are the template's layout, and belong to neither part.
    """

    def __init__(
        self,
        tokenizer: Tokens,
        stops: Sequence[str],
        tags: Tags | None,
        call_tags: Sequence[str] = (),
    ) -> None:
        self._call_tags = call_tags
        self._tokenizer, self._stop_strings, self._tags = tokenizer, stops, tags
        self._begin(thinking=bool(tags and tags.opened))
        self.reasoned = self._thinking
        self._undecided = tags is not None and not tags.opened
        self.may_stop = True

    @property
    def stopped(self) -> bool:
        """Whether the answer has met a stop string."""
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    def push(self, token: int) -> list[Piece]:
        if self._tags and self._undecided and token == self._tags.opening:
            self._begin(thinking=True)
            self.reasoned, self._undecided = True, False
            return []
        if self._tags and self._thinking and token == self._tags.closing:
            pieces = self.flush()
            self._begin(thinking=False)
            return pieces
        return self._give(self._detokenizer.push(token), last=False)

    def flush(self) -> list[Piece]:
        """Return what is left of this part, once no token of it will follow."""
        return self._give(self._detokenizer.flush(), last=True)

    def _begin(self, thinking: bool) -> None:
        self._thinking = thinking
        self._detokenizer = Detokenizer(self._tokenizer, self._call_tags)
        self._stops = StopStrings(() if thinking else self._stop_strings)
        self._held = ""  # White space that may turn out to stand before a tag.
        self._started = False
        self._label = self._tags.label if self._tags and thinking else ""
        self._unsure = ""  # Text that may be the start of the label.

    def _give(self, text: str, last: bool) -> list[Piece]:
        if self._label:
            text, self._unsure = self._unsure + text, ""
            if self._label.startswith(text):
                self._unsure = text
                return []
            text, self._label = text.removeprefix(self._label), ""
        if self.reasoned and not self._started:
            text = text.lstrip("\n")
        self._started = self._started or bool(text)
        if text.strip():
            self._undecided = False
        text = self._stops.push(text) if self.may_stop else text
        text = self._held + text + (self._stops.flush() if last else "")
        if self._thinking:
            certain = text.rstrip("\n")
        else:
            certain = "" if self._undecided and not (last or self.stopped) else text
        self._held = text[len(certain) :]
        return [Piece(certain, self._thinking)] if certain else []
