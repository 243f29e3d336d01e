"""Images as parts of OpenAI-style messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xrun.errors import UsageError
from xrun.images.source import read_image

ContentPart = Mapping[str, Any]


def image_part(source: object) -> ContentPart:
    return {"type": "image_url", "image_url": {"url": source}}


def part_source(part: object) -> object | None:
    """What an image part points to, as OpenAI or transformers spell it. None for other parts."""
    match part:
        case {"type": "text"}:
            return None
        case {"image_url": {"url": source}} | {"image_url": str(source)}:
            return source
        case {"type": "image", **rest}:
            given = (rest.get(key) for key in ("image", "url", "path"))
            return next((source for source in given if source is not None), None)
    return None


def has_images(messages: object) -> bool:
    """Safe on messages that have not been checked."""
    return isinstance(messages, list) and any(
        part_source(part) is not None
        for message in messages
        if isinstance(message, Mapping) and isinstance(message.get("content"), list)
        for part in message["content"]
    )


def with_images(
    content: str | Sequence[ContentPart], sources: Iterable[object]
) -> str | Sequence[ContentPart]:
    """Images go before the text, as both families were trained."""
    if not (parts := list(map(image_part, sources))):
        return content
    if isinstance(content, str):
        content = [{"type": "text", "text": content}] if content else []
    return [*parts, *content]


def attach(messages: Sequence[ContentPart], sources: Sequence[object]) -> list[ContentPart]:
    """Add images to the last message of the user."""
    if not sources:
        return list(messages)
    users = [at for at, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise UsageError("Images need a message with the role user. Add one.")
    at = users[-1]
    message = {**messages[at], "content": with_images(messages[at]["content"], sources)}
    return [*messages[:at], message, *messages[at + 1 :]]


def embed(source: object, fetch: bool) -> str:
    """A data: URL of the image, which outlives its file. Damage is found now, under its name."""
    file = read_image(source, fetch=fetch, pipes=True)
    for _ in file.open().read(file.page):
        pass
    return file.data_url
