"""The rows of a job: their ids, shards and requests, from JSON entries or from files."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self

from xrun.batch.digests import digest
from xrun.errors import UsageError
from xrun.fields import Object
from xrun.images.parts import has_images, with_images
from xrun.images.source import is_image, read_image
from xrun.io.json_entries import Entry
from xrun.openai.request import ChatRequest, read_body
from xrun.prompt.messages import join_prompt
from xrun.settings import Settings

# After this many lines without one JSON object, the input is some other kind of file.
_HOPELESS = 1000
EXAMPLE = '{"prompt": "Hello"}'
DEFAULT_MAX_TOKENS = 2048
_URL = "/v1/chat/completions"
_ENVELOPE = ("custom_id", "method", "url", "body")


class RowError(NamedTuple):
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Row:
    number: int  # from 1, over all shards
    custom_id: str | int
    place: str  # as errors name it
    value: dict[str, Any] = field(default_factory=dict)
    problem: RowError | None = None  # why it has no answer, or no whole one

    def failed(self, code: str, message: str) -> Self:
        return replace(self, problem=RowError(code, " ".join(message.splitlines())))

    @property
    def digest(self) -> str:
        return digest([self.custom_id, self.value])

    @property
    def has_images(self) -> bool:
        bodies = (self.value, self.value.get("body"))
        return any(isinstance(body, dict) and has_images(body.get("messages")) for body in bodies)


@dataclass(frozen=True)
class RowShard:
    """Every `count`th row, from row `index`."""

    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        """0 stands for N, so that task ids from 0 and from 1 both cover each row once."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())
        if not match or not int(match[2]) or int(match[1]) > int(match[2]):
            raise UsageError(f"--shard takes I/N with I at most N, such as 2/8, not {text!r}.")
        return cls(int(match[1]) or int(match[2]), int(match[2]))

    def has(self, row: Row) -> bool:
        return (row.number - self.index) % self.count == 0

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


def json_rows(entries: Iterable[Entry], name: str) -> Iterator[Row]:
    found_object = False
    for number, entry in enumerate(entries, 1):
        row = Row(number=number, custom_id=str(entry.number), place=entry.place)
        try:
            value = entry.parse(entry.place)
            if not isinstance(value, dict):
                raise UsageError(f"{entry.place} is not a JSON object. Write it like {EXAMPLE}.")
        except UsageError as error:
            if number == _HOPELESS and not found_object:
                raise UsageError(
                    f"{name} has no JSON object in its first {_HOPELESS:,} rows.\n"
                    f"Write each on one line, like {EXAMPLE}. For text: jq -cR '{{prompt: .}}'"
                ) from error
            with suppress(ValueError, RecursionError):  # Python writes NaN, which is no JSON.
                if isinstance(loose := json.loads(entry.data), dict):
                    row = replace(_identified(replace(row, value=loose)), value=row.value)
            yield row.failed("invalid_json", str(error))
        else:
            found_object = True
            yield _identified(replace(row, value=value))


def _identified(row: Row) -> Row:
    custom_id = row.value.get("custom_id")
    if custom_id is None:
        return row
    if type(custom_id) in (str, int):
        return replace(row, custom_id=custom_id)
    message = f"{row.place}: custom_id must be a string or a whole number."
    return row.failed("invalid_request", message)


def file_rows(
    names: Iterable[str], read: Callable[[str], str], prompt: str, raw: bool
) -> Iterator[Row]:
    """Each file is asked what `xrun chat PROMPT < FILE` would ask, or `--image FILE`."""
    numbers = count(1)
    for name in names:
        try:
            if is_image(name):
                values = _page_requests(name, prompt)
            else:
                values = {name: _text_request(name, read(name), prompt, raw)}
        except UsageError as error:
            row = Row(number=next(numbers), custom_id=name, place=name)
            yield row.failed("invalid_file", str(error))
        else:
            for place, value in values.items():
                yield Row(number=next(numbers), custom_id=place, place=place, value=value)


def _page_requests(name: str, prompt: str) -> dict[str, dict[str, Any]]:
    """A row for each page, so that none outgrows the context. Its id is NAME, or NAME#PAGE."""
    file = read_image(Path(name))
    pages = len(file.open()) if file.page is None else 1  # A page's id names it already.
    # With the content in the row's digest, --resume notices a file that has changed.
    metadata = {"sha256": hashlib.sha256(file.data).hexdigest()}
    marks = [""] if pages == 1 else [f"#{page}" for page in range(1, pages + 1)]
    # Under ./ a name such as data:1.png is still a path.
    path = f"./{name}" if ":" in name and not name.startswith("/") else name
    return {
        name + mark: {
            "messages": [{"role": "user", "content": with_images(prompt, [path + mark])}],
            "metadata": metadata,
        }
        for mark in marks
    }


def _text_request(name: str, text: str, prompt: str, raw: bool) -> dict[str, Any]:
    if not text.strip():
        raise UsageError(f"{name} is empty. Leave it out.")
    return {"prompt": join_prompt(text, prompt, raw)}


def refusing_duplicates(rows: Iterable[Row]) -> Iterator[Row]:
    seen: set[str] = set()
    for row in rows:
        if row.problem:
            yield row
        elif str(row.custom_id) in seen:
            origin = "" if "custom_id" in row.value else ", which is this row's default"
            message = f"{row.place}: an earlier row has this custom_id{origin}. Give each its own."
            yield row.failed("duplicate_custom_id", message)
        else:
            seen.add(str(row.custom_id))
            yield row


def read_request(value: Object, defaults: Settings) -> ChatRequest:
    """A row is the body of a request, bare or in the envelope of OpenAI's batch input."""
    if value.get("url") not in (None, _URL, _URL.removeprefix("/v1")):
        raise UsageError(f'Only the url {_URL} is served. To continue text, add "raw": true.')
    if not isinstance(inner := value.get("body", {}), dict):
        raise UsageError(f"body must be an object, such as {EXAMPLE}.")
    body = {key: item for key, item in {**value, **inner}.items() if key not in _ENVELOPE}
    if body.get("max_tokens") is None:
        body["max_tokens"] = defaults.token_limit or DEFAULT_MAX_TOKENS
    return read_body(body, defaults)
