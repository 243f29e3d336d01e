"""Puts a rendered prompt's turns into the form that the model itself writes.

Gemma 4 and gpt-oss write thoughts, text and calls all within one turn, and their templates frame
that wrongly for some histories. Messages are escaped by now, so every mark is the template's.
"""

import re

from xrun.answer.tool_parsers import CallFormat
from xrun.answer.tool_parsers.harmony import CHANNEL, END, MESSAGE, START

_ASSISTANT = f"{START}assistant"
FINAL = f"{CHANNEL}final{MESSAGE}"
_PREAMBLE = f"{CHANNEL}commentary{MESSAGE}"
_EMPTY_THOUGHT = f"{_ASSISTANT}{CHANNEL}analysis{MESSAGE}{END}"

_OPEN, _CLOSE, _MODEL = "<|turn>", "<turn|>\n", "<|turn>model\n"
_CALL, _RESULT_END = "<|tool_call>", "<tool_response|>"
_CALL_END, _QUOTE = "<tool_call|>", '<|"|>'
_NONE = re.compile(r"(?<=[:,\[])None(?=[,\]}])")
_BETWEEN = re.compile(rf"(?={re.escape(_OPEN)})|(?<={re.escape(_CLOSE)})")
_THOUGHT_START, _THOUGHT_END = "<|channel>", "<channel|>"


def as_the_model_writes(text: str, form: CallFormat | None) -> str:
    if form == "harmony":
        return _on_their_channels(text)
    return _with_nulls(_with_whole_turns(text)) if form == "gemma4" else text


def _on_their_channels(text: str) -> str:
    """An answer is final, and text that leads up to a call is commentary."""
    text = text.replace(_ASSISTANT + MESSAGE, _ASSISTANT + FINAL)
    text = text.replace(_EMPTY_THOUGHT + _ASSISTANT + _PREAMBLE, _ASSISTANT + _PREAMBLE)
    messages = re.split(f"(?={re.escape(START)})", text)
    for at, following in enumerate(messages[1:]):
        header = following.partition(MESSAGE)[0]
        is_call = header.startswith(_ASSISTANT) and "to=functions." in header
        if is_call and messages[at].startswith(_ASSISTANT + FINAL):
            messages[at] = messages[at].replace(FINAL, _PREAMBLE, 1)
    return "".join(messages)


def _with_whole_turns(text: str) -> str:
    """Gemma 4's turn goes on through calls and their results, and is closed before the next."""
    if _CALL not in text:
        return text
    pieces: list[str] = []
    in_model = False
    for piece in filter(None, _BETWEEN.split(text)):
        is_model = piece.startswith(_MODEL) or (in_model and not piece.startswith(_OPEN))
        if in_model:
            pieces[-1:] = (
                _continued(pieces[-1], piece) if is_model else [_closed(pieces[-1]), piece]
            )
        else:
            pieces.append(piece)
        in_model = is_model
    return "".join(pieces)


def _continued(before: str, piece: str) -> list[str]:
    """Two pieces of the model's that follow each other."""
    body = piece.removeprefix(_MODEL)
    if before.endswith(_RESULT_END):
        return [before, body]
    if not before.endswith(_CLOSE):  # a call that got no result
        return [_closed(before), _MODEL + body]
    if _CALL not in body:  # a second answer, or the opening of the next
        return [before, _MODEL + body]
    # The text beside a call came as a message of its own. It belongs after the call's thought.
    thought = ""
    if body.startswith(_THOUGHT_START) and _THOUGHT_END in body:
        end = body.index(_THOUGHT_END) + len(_THOUGHT_END)
        thought, body = body[:end], body[end:]
    opening = _MODEL if before.startswith(_MODEL) else ""
    said = before.removeprefix(_MODEL).removesuffix(_CLOSE)
    return [opening + thought + said, body]


def _closed(piece: str) -> str:
    return piece if piece.endswith(_CLOSE) else piece + _CLOSE


def _with_nulls(text: str) -> str:
    """Gemma 4's first templates print a null argument as Python does."""
    first, *pieces = text.split(_CALL)
    for at, piece in enumerate(pieces):
        call, end, rest = piece.partition(_CALL_END)
        parts = call.split(_QUOTE)
        parts[::2] = [_NONE.sub("null", unquoted) for unquoted in parts[::2]]
        pieces[at] = _QUOTE.join(parts) + end + rest if end else piece
    return _CALL.join([first, *pieces])
