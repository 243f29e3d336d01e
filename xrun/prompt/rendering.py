"""Runs a chat template in transformers' sandbox, for a bounded time."""

from collections.abc import Mapping, Sequence
from itertools import islice
from time import thread_time
from typing import Any

from xrun.answer.completion import Message
from xrun.errors import TooLongError

# Gemma 4's and gpt-oss's templates scan the whole history again for each message.
MOST_SECONDS = 20.0
_PIECES_BETWEEN_CHECKS = 8


def render(
    source: str, messages: Sequence[Message], variables: Mapping[str, Any], opening: bool
) -> str:
    """The template gets the messages as they are.

    `apply_chat_template` would remove a null content, which some templates need beside calls, and
    add the key `thinking`, for which some templates write an answer as reasoning.
    """
    from transformers.utils.chat_template_utils import _compile_jinja_template, _plain_template_data

    given = {"tools": None, "documents": None, **variables, "messages": list(messages)}
    # The sandbox would let a template call the methods of any object but JSON's.
    plain = _plain_template_data(given)
    pieces = _compile_jinja_template(source).generate(plain, add_generation_prompt=opening)
    deadline = thread_time() + MOST_SECONDS
    written: list[str] = []
    while some := list(islice(pieces, _PIECES_BETWEEN_CHECKS)):
        written += some
        if thread_time() > deadline:
            raise TooLongError(
                f"The chat template takes more than {MOST_SECONDS:g} s to write these "
                f"{len(messages):,} messages.\nSend fewer messages."
            )
    return "".join(written)
