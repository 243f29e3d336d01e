"""What the readers of both dialects do alike."""

from collections.abc import Callable, Iterable

from xrun.errors import UsageError
from xrun.fields import Object
from xrun.protocols.openai.parts import text_part
from xrun.protocols.openai.synonyms import with_own_names
from xrun.protocols.reading import Fields

# Neither dialect's reply has a place for these, and Responses' `prompt` is no text.
_CHAT_ONLY = ("prompt", "logprobs", "top_logprobs", "prompt_logprobs")


def chat_body(body: Fields, translated: Object, objects: Iterable[str]) -> Object:
    """The fields that were not `translated` mean what they mean in a chat body.

    That takes the dialect's own `objects` too, and would ignore one of another shape.
    """
    for key in objects:
        body.get(key, dict)
    chat = with_own_names({**body.values, **translated})
    if chat.get("n", 1) != 1:
        raise body.refusal("n", "is not supported. Send a request for each answer.", "unsupported")
    return {key: value for key, value in chat.items() if key not in _CHAT_ONLY}


def result_parts(result: Fields, key: str, read: Callable[[Fields], list[Object]]) -> list[object]:
    """An agent sends a tool's result with every later turn, so a refusal would end its work.

    A block that cannot be translated passes as it is, and the prompt gets a note in its place.
    """
    content = result.get(key, str, list)
    parts: list[object] = []
    for block in [text_part(content)] if isinstance(content, str) else content or ():
        try:
            parts += read(Fields(block))
        except UsageError:
            parts.append(block)
    return parts
