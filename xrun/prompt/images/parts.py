"""Images as parts of OpenAI-style messages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from xrun.errors import TooLongError, UsageError, first_line, warn_about_prompt
from xrun.io.image_files import read_image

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
    return count_images(messages) > 0


def count_images(messages: object) -> int:
    if not isinstance(messages, list):
        return 0
    return sum(
        part_source(part) is not None
        for message in messages
        if isinstance(message, Mapping) and isinstance(message.get("content"), list)
        for part in message["content"]
    )


def needs_vision(messages: object) -> bool:
    """Whether an image stands outside tools' results, where no note can take its place."""
    return isinstance(messages, list) and has_images([x for x in messages if not _is_result(x)])


def convert_images(messages: Any, convert: Callable[[object, bool], Iterable[ContentPart]]) -> Any:
    """The messages with `convert(source, is_result)` for each image. Safe on unchecked messages.

    An agent sends its tools' results again with each turn, so a refusal would end its conversation
    for good. There, an image that `convert` refuses becomes a note to the model.
    """
    causes: list[str] = []

    def converted(part: Any, is_result: bool) -> Iterable[ContentPart]:
        if (source := part_source(part)) is None:
            return [part]
        try:
            return convert(source, is_result)
        except UsageError as error:
            if not is_result or isinstance(error, TooLongError):
                raise
            causes.append(first_line(error.args[0]).partition(". ")[0].rstrip("."))
            return [note_for("an image", causes[-1])]

    def each(message: Any) -> object:
        if not has_images([message]):
            return message
        is_result = _is_result(message)
        content = [new for part in message["content"] for new in converted(part, is_result)]
        return {**message, "content": content}

    changed = list(map(each, messages)) if has_images(messages) else messages
    if causes:
        warn_about_prompt(f"The model gets a note for an image in a tool's result. {causes[-1]}.")
    return changed


def note_for(what: str, cause: str = "") -> ContentPart:
    """What the model reads in place of a part of a tool's result."""
    text = f"The tool returned {what}, which you cannot read here."
    return {"type": "text", "text": f"[{text} {cause}.]" if cause else f"[{text}]"}


def _is_result(message: object) -> bool:
    return isinstance(message, Mapping) and message.get("role") == "tool"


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
