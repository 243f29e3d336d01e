"""What one request may ask of a server that others share."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from xrun.errors import UsageError
from xrun.fields import Object
from xrun.io.image_files import ImageFile, locate_page, read_image
from xrun.prompt.images.parts import ContentPart, convert_images, count_images, image_part
from xrun.serve.errors import HttpError

MOST_IMAGES = 64
MOST_STOPS, LONGEST_STOP = 64, 256  # They are searched for on the engine's thread.
MOST_TOOLS = 512
LARGE_GRAMMAR_BYTES = 4 << 20
MOST_GRAMMAR_BYTES = 512 << 20  # of the large ones that open requests hold, together
MOST_LOGPROBS = 2**21  # in one response, alternatives included
# The time to compile a grammar grows with its square.
MOST_PROPERTIES, MOST_SCHEMA_BYTES = 1000, 2**20


def check_limits(body: Object) -> None:
    """Before anything is compiled. A field of the wrong type is left to its own check."""
    stops = stop if isinstance(stop := body.get("stop"), list) else [stop]
    if len(stops) > MOST_STOPS or any(isinstance(x, str) and len(x) > LONGEST_STOP for x in stops):
        raise _beyond("stop", f"{MOST_STOPS} strings of {LONGEST_STOP} characters")
    if isinstance(tools := body.get("tools"), list) and len(tools) > MOST_TOOLS:
        raise _beyond("tools", f"{MOST_TOOLS} tools")
    for key in ("response_format", "tools", "chat_template_kwargs"):
        if len(json.dumps(body.get(key))) > MOST_SCHEMA_BYTES:
            raise _beyond(key, f"{MOST_SCHEMA_BYTES // 2**20} MiB")
    for key, schemas in (("response_format", [body.get("response_format")]), ("tools", tools)):
        if isinstance(schemas, list) and any(_properties(x) > MOST_PROPERTIES for x in schemas):
            raise _beyond(key, f"{MOST_PROPERTIES:,} properties in a schema")


def _properties(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_properties, value))
    if not isinstance(value, dict):
        return 0
    own = value.get("properties")
    return (len(own) if isinstance(own, dict) else 0) + sum(map(_properties, value.values()))


def _beyond(key: str, limit: str) -> UsageError:
    message = f"{key} is beyond this server's limit of {limit}. Send less."
    return UsageError(message, param=key, code="limit_exceeded")


def too_many_logprobs() -> HttpError:
    message = (
        f"The response would be beyond this server's limit of {MOST_LOGPROBS:,} log-probabilities, "
        "alternatives included. Ask for fewer alternatives, or split the request."
    )
    return HttpError(400, message, "limit_exceeded", "logprobs")


def may_name_images(value: object) -> bool:
    """For a body in any dialect, before it is read."""
    if isinstance(value, dict):
        named = any("image" in key for key in value) or value.get("type") == "image"
        return named or any(map(may_name_images, value.values()))
    return isinstance(value, list) and any(map(may_name_images, value))


def with_images_read(messages: Any, fetch: bool, folder: Path | None, refusal: str = "") -> Any:
    """Reads them here, so that a slow URL holds up nobody else, and no path gets further.

    `refusal` says why this server takes no image. In a tool's result, a refused one is a note.
    """
    beyond, taken = count_images(messages) - MOST_IMAGES, 0

    def read(source: object, is_result: bool) -> list[ContentPart]:
        nonlocal beyond, taken
        if refusal:
            raise UsageError(refusal)
        if is_result and beyond > 0:  # The oldest results go, since an agent needs its latest.
            beyond -= 1
            raise _beyond("messages", f"{MOST_IMAGES} images")
        taken += 1
        if taken > MOST_IMAGES:
            raise _beyond("messages", f"{MOST_IMAGES} images")
        return [image_part(_read_allowed(source, fetch, folder))]

    return convert_images(messages, read)


def _read_allowed(source: object, fetch: bool, folder: Path | None) -> ImageFile:
    scheme = source.partition(":")[0].lower() if isinstance(source, str) else ""
    if scheme == "data" and ":" in str(source):
        return read_image(source)
    if scheme in ("http", "https") and fetch and str(source)[len(scheme) :].startswith("://"):
        return read_image(source, fetch=True)
    if scheme == "file" and folder and (path := _inside(str(source), folder)):
        return read_image(path)
    raise UsageError(
        "This server reads an image only from a data: URL, such as data:image/png;base64,...\n"
        "Its owner can allow more with --fetch-images or --allowed-local-media-path.",
        param="messages",
        code="image_not_allowed",
    )


def _inside(url: str, folder: Path) -> str | None:
    """With links and .. resolved."""
    try:
        parts = urlsplit(url)
        name, page = locate_page(unquote(parts.path) + f"#{parts.fragment}" * bool(parts.fragment))
        path = Path(name).resolve()
    except (OSError, ValueError, RuntimeError):
        return None
    if parts.netloc in ("", "localhost") and path.is_relative_to(folder.resolve()):
        return f"{path}#{page}" if page is not None else str(path)
    return None
