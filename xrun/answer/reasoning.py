"""The tags around a model's reasoning. They count only as tokens, never as text."""

from collections.abc import Sequence
from typing import NamedTuple

from xrun.answer.detokenizer import Tokens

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
    label = _GEMMA_LABEL if pair == _GEMMA else ""
    # An earlier answer may hold a stray tag. Some templates open the turn without being asked to.
    opened = (
        last >= 0
        and prompt[last] == opening
        and (
            last >= boundary or tokenizer.decode(prompt[last + 1 :]).strip() in ("", label.strip())
        )
    )
    breaks = map(tokenizer.token_id, _LINE_BREAKS if _PAIRS[pair] else ())
    spelt = (x for x in breaks if x is not None and tokenizer.decode([x]) == "\n")
    return Tags(opening, closing, opened, next(spelt, None), label)


def may_reason(tokenizer: Tokens, tags: Tags, turn: Sequence[int]) -> bool:
    """`turn` is the start of the answer that the prompt holds.

    Some models have the tags in their vocabulary, but were never taught to use them.
    """
    taught = any(tokenizer.template_reads(closing) for _, closing in _PAIRS)
    return tags.opened or bool(tags.channels) or (tags.closing not in turn and taught)
