"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.

A tokenizer looks for its added tokens first, and normalises the text afterwards. So a mark inside
the spelling hides it from the search, and a normaliser that removes the mark lets the text be
split just as any other text in that place would be.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from xrun.answer.completion import Message
from xrun.prompt.history import CLOSE_THOUGHT
from xrun.prompt.messages import REASONING_KEYS

# Unicode reserves these noncharacters for a program's internal use.
_MARK = "\ufdd0\ufdef\ufdd0"
# How the mark comes out where a template prints a list with Python's repr, or JSON as ASCII.
_SPELT_MARK = ascii(_MARK)[1:-1]
# Some tokenizers also add runs of spaces or plain words, and those are ordinary text.
_MARKUP = re.compile(r"<.+>|\[.+\]")


class Escaper:
    def __init__(self, backend: Any, image_token_id: int | None = None) -> None:
        self._backend = backend
        by_id = backend.get_added_tokens_decoder()
        added = by_id.values()
        self._special = {token.content for token in added if token.special}
        if image_token_id in by_id:  # Not every copy of a tokenizer calls it special.
            self._special.add(by_id[image_token_id].content)
        self._control = self._special | {
            token.content for token in added if _MARKUP.fullmatch(token.content)
        }

    def escape(self, message: Message) -> Message:
        """Mark the control tokens in every string of a message."""
        # An earlier answer keeps its markup: templates look for </think> there to drop reasoning.
        spellings = self._special if message["role"] == "assistant" else self._control
        # The closing tag would have ended the reasoning, so there it was text.
        in_thought = spellings | (self._control & {CLOSE_THOUGHT})
        by_key = {"tool_calls": self._control, **dict.fromkeys(REASONING_KEYS, in_thought)}
        return {key: _mark(value, by_key.get(key, spellings)) for key, value in message.items()}

    def escape_data(self, value: Any) -> Any:
        return _mark(value, self._control)

    def encode(self, text: str) -> list[int]:
        """Encode text that may hold marks, adding no tokens around it."""
        text = text.replace(_SPELT_MARK, _MARK)
        backend = self._unmarking_backend if _MARK in text else self._backend
        tokens: list[int] = backend.encode(text, add_special_tokens=False).ids
        return tokens

    @cached_property
    def _unmarking_backend(self) -> Any:
        """A copy, made only when needed, since a large vocabulary takes a second."""
        layout = json.loads(self._backend.to_str())
        unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        steps = [unmark, layout["normalizer"]] if layout["normalizer"] else [unmark]
        layout["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in layout["added_tokens"]:
            if token["content"] in self._control:
                token["normalized"] = False  # Or it would be looked for once the mark is gone.
        return type(self._backend).from_str(json.dumps(layout))


def _mark(value: Any, spellings: Iterable[str]) -> Any:
    if isinstance(value, str):
        # The mark follows the first character. A lookahead finds spellings that overlap, too.
        found = [re.escape(spelling) for spelling in spellings if spelling in value]
        return re.sub(f"(?={'|'.join(found)})(?s:.)", rf"\g<0>{_MARK}", value) if found else value
    if isinstance(value, Mapping):
        return {_mark(key, spellings): _mark(item, spellings) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mark(item, spellings) for item in value]
    return value
