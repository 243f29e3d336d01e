"""Keeps text that spells a control token, such as `<|im_end|>`, from becoming that token.

A tokenizer looks for its added tokens first, and normalizes the text afterwards. So MARK is put
inside the spelling to hide it from that search, and an added normalizer then removes MARK.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from xrun.answer.completion import Message
from xrun.prompt.messages import REASONING_KEYS

# Unicode reserves these noncharacters for a program's internal use.
MARK = "\ufdd0\ufdef\ufdd0"
# MARK as it comes out of a template that prints with Python's repr, or as ASCII-only JSON.
_ESCAPED_MARK = ascii(MARK)[1:-1]
# Some tokenizers also add runs of spaces or plain words, and those are ordinary text.
_MARKUP = re.compile(r"<.+>|\[.+\]")
_SHORT_TEXT = 2048  # characters; tokenizing so many takes a few milliseconds


class Escaper:
    def __init__(self, backend: Any, image_token_id: int | None = None) -> None:
        self._backend = backend
        by_id = backend.get_added_tokens_decoder()
        added = by_id.values()
        special = {token.content for token in added if token.special}
        if image_token_id in by_id:  # Some tokenizer files do not flag it as special.
            special.add(by_id[image_token_id].content)
        markup = {token.content for token in added if _MARKUP.fullmatch(token.content)}
        self._special, self._control = frozenset(special), frozenset(special | markup)
        # A real </think> token would have ended the reasoning, so one inside it was plain text.
        self._in_reasoning = self._special | (self._control & {"</think>"})

    def escape(self, message: Message) -> Message:
        """Mark the control tokens in every string of a message."""
        if message["role"] != "assistant":
            return {key: _mark(value, self._control) for key, value in message.items()}
        # An earlier answer keeps its markup: templates look for </think> there to drop reasoning.
        by_key = {"tool_calls": self._control, **dict.fromkeys(REASONING_KEYS, self._in_reasoning)}
        return {key: _mark(value, by_key.get(key, self._special)) for key, value in message.items()}

    def escape_data(self, value: Any) -> Any:
        return _mark(value, self._control)

    def encode(self, text: str) -> list[int]:
        """Encode text that may hold marks, adding no tokens around it."""
        text = text.replace(_ESCAPED_MARK, MARK)
        backend = self._unmarking_backend if MARK in text else self._backend
        tokens: list[int] = encoding(backend, text).ids
        return tokens

    @cached_property
    def _unmarking_backend(self) -> Any:
        """A copy of the tokenizer that removes MARK. Copying a large one takes a second."""
        layout = json.loads(self._backend.to_str())
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        steps = [unmark, layout["normalizer"]] if layout["normalizer"] else [unmark]
        layout["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in layout["added_tokens"]:
            if token["content"] in self._control:
                token["normalized"] = False  # Otherwise it would match once MARK is removed.
        return type(self._backend).from_str(json.dumps(layout))


def encoding(backend: Any, text: str, framed: bool = False) -> Any:
    """Long texts use the batch call, which releases the GIL. Short ones avoid its thread pool."""
    if len(text) <= _SHORT_TEXT:
        return backend.encode(text, add_special_tokens=framed)
    return backend.encode_batch_fast([text], add_special_tokens=framed)[0]


def _mark(value: Any, spellings: frozenset[str]) -> Any:
    if isinstance(value, str):
        return _first_characters(spellings).sub(rf"\g<0>{MARK}", value) if spellings else value
    if isinstance(value, Mapping):
        return {_mark(key, spellings): _mark(item, spellings) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mark(item, spellings) for item in value]
    return value


@lru_cache(maxsize=16)
def _first_characters(spellings: frozenset[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling. The lookahead finds overlapping ones too."""
    branches = _branches(sorted(spellings))
    return re.compile("|".join(f"{first}(?={rest})" for first, rest in branches))


def _branches(words: list[str]) -> Iterator[tuple[str, str]]:
    """Turn sorted words into a regex trie, whose search time does not grow with their number."""
    for first, group in groupby(filter(None, words), lambda word: word[0]):
        rests = [word[1:] for word in group]
        if len(rests) == 1 or not rests[0]:
            yield re.escape(first), re.escape(rests[0])
        else:
            yield re.escape(first), f"(?:{'|'.join(map(''.join, _branches(rests)))})"
