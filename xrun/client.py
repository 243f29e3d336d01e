"""A served model, as `xrun chat` uses it. Every warm call waits for this file's imports."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from xrun.answer.completion import Call, Completion, Message, assistant_message
from xrun.answer.events import End, PromptProgress, Reasoning, Text, ToolCall
from xrun.answer.reasoning import Piece
from xrun.errors import RunError, TooLongError, UsageError, XrunError, first_line, warn_about_prompt
from xrun.fields import declared
from xrun.io.json_input import MAX_JSON_BYTES
from xrun.prompt.chat_model import ModelInfo
from xrun.prompt.images.parts import ContentPart, convert_images, embed, image_part
from xrun.prompt.messages import Prompt
from xrun.protocols.native import PREFIX, VERSION, read_error, read_event
from xrun.settings import Settings

_GREETING_S = 20
_SILENCE_S = 300  # An answer that waits its turn still gives a sign of life every few seconds.


class GoneError(RunError):
    """The server did not take the request: it is down, hangs, or is shutting down."""


class RemoteStream:
    """Closing it hangs up, which frees its slot."""

    def __init__(self, response: HTTPResponse, close: Callable[[], None], name: str) -> None:
        self.completion: Completion | None = None
        self.close = close
        self._response, self._name = response, name
        self._pieces: list[Piece] = []
        self._calls: list[Call] = []
        self._progress = PromptProgress(0, 1)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if not piece.is_reasoning)

    @property
    def reasoning(self) -> str | None:
        return "".join(piece.text for piece in self._pieces if piece.is_reasoning) or None

    @property
    def message(self) -> Message:
        return assistant_message(self.text, self.reasoning, self._calls)

    def prefill(self) -> Iterator[tuple[int, int]]:
        while (before := self._progress).done < before.total and not self.completion:
            self._receive()
            if self._progress != before:
                yield self._progress

    def pieces(self) -> Iterator[Piece]:
        given = 0
        while given < len(self._pieces) or not self.completion:
            if given < len(self._pieces):
                yield self._pieces[given]
                given += 1
            else:
                self._receive()
        if self.completion.error:
            raise RunError(self.completion.error)

    def wait(self) -> Completion:
        while not self.completion:
            self._receive()
        return self.completion

    def _receive(self) -> None:
        line = b""
        with suppress(OSError, HTTPException):
            line = self._response.readline()
        if not line.endswith(b"\n"):
            raise RunError(f"{self._name} was lost during this answer. Ask again.")
        match read_event(json.loads(line[5:]) if line.startswith(b"data:") else {}):
            case PromptProgress() as progress:
                self._progress = progress
            case Reasoning() | Text() as event:
                self._pieces.append(Piece(event.text, isinstance(event, Reasoning)))
            case ToolCall(call):
                self._calls.append(call)
            case End(completion):
                self.completion = completion


class RemoteModel:
    """A `ChatModel`, once `greet` has been called. `name` begins the sentences of its errors."""

    def __init__(
        self, connect: Callable[[], HTTPConnection], name: str, key: str = "", root: str = ""
    ) -> None:
        self._connect, self._name, self._key, self._root = connect, name, key, root
        self.info: ModelInfo
        self.names: list[str] = []
        self.template_reads: list[str] = []

    def greet(self) -> None:
        about = self._ask("model")
        if about.get("protocol") != VERSION:
            raise self._stranger()
        self.info = ModelInfo(**about["info"])._replace(load_s=0.0)
        self.names, self.template_reads = about["names"], about["template_reads"]

    def count(self, prompt: Prompt, settings: Settings) -> int:
        return int(self._ask("count", _body(prompt, settings))["tokens"])

    def prepare(self, prompt: Prompt, settings: Settings) -> bytes:
        self._ask("check", body := _body(prompt, settings))
        return body

    def start(self, prepared: bytes) -> RemoteStream:
        with ExitStack() as stack:
            response = self._send(stack, "answer", prepared)
            return RemoteStream(response, stack.pop_all().close, self._name)

    def load_weights(self) -> None:
        """A server listens only once it has."""

    def enable_vision(self) -> None:
        raise UsageError(f"{self._name} has not loaded a vision tower. Send only text.")

    def _ask(self, route: str, body: bytes | None = None) -> dict[str, Any]:
        with ExitStack() as stack:
            reply = _object(self._send(stack, route, body))
        for warning in reply.get("warnings", ()):
            warn_about_prompt(warning)
        return reply

    def _send(self, stack: ExitStack, route: str, body: bytes | None) -> HTTPResponse:
        connection = stack.enter_context(closing(self._connect()))
        connection.timeout = _SILENCE_S if body else _GREETING_S
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            connection.request(
                "POST" if body else "GET", self._root + PREFIX + route, body, headers
            )
            response = stack.enter_context(connection.getresponse())
        except OSError as error:
            cause = (error.strerror or first_line(error)).rstrip(".")
            raise GoneError(
                f"{self._name} does not answer: {cause}.\n"
                "Start it with `xrun serve`, or check --server and $XRUN_SERVER."
            ) from error
        except HTTPException as error:
            raise self._stranger() from error
        if response.status != 200:
            raise self._refusal(response.status, _object(response))
        return response

    def _refusal(self, status: int, reply: dict[str, Any]) -> XrunError:
        match status, reply:
            case _, {"failure": {"kind": _, "message": _, "param": _, "code": _} as failure}:
                return read_error(failure)
            case 401, _:
                problem = "refuses this API key" if self._key else "wants an API key"
                return UsageError(f"{self._name} {problem}. Set $XRUN_API_KEY or --api-key.")
            case _, {"error": {"message": str(message)}} if status not in (404, 405):
                kind = GoneError if status == 503 else RunError if status >= 429 else UsageError
                return kind(f"{self._name} says: {first_line(message)}")
            case _ if status in (502, 503, 504):
                return GoneError(f"{self._name} is down: its proxy gave the status {status}.")
        return self._stranger()

    def _stranger(self) -> UsageError:
        return UsageError(
            f"{self._name} is not xrun's, or is of another version.\n"
            "Give --server the address that this version's `xrun serve` prints."
        )


def at_url(url: str, key: str) -> RemoteModel:
    """The scheme may be left out, and /v1 may follow, as `xrun serve` prints it."""
    if not (key.isascii() and key.isprintable()):
        raise UsageError("The API key must be printable ASCII. Check $XRUN_API_KEY or --api-key.")
    with suppress(ValueError, KeyError, HTTPException):
        parts = urlsplit(url if "://" in url else f"http://{url}")
        kind: Any = {"http": HTTPConnection, "https": HTTPSConnection}[parts.scheme]
        if parts.hostname and not (parts.username or parts.query) and url.isascii():
            parts.hostname.encode("idna")
            connect = partial(kind, parts.hostname, parts.port or kind.default_port)
            connect()  # It checks the name, and connects only at the first request.
            root = parts.path.rstrip("/").removesuffix("/v1")
            return RemoteModel(connect, f"The server at {parts.netloc}", key, root)
    raise UsageError("--server and $XRUN_SERVER take an address such as http://127.0.0.1:8000.")


def _object(response: HTTPResponse) -> dict[str, Any]:
    with suppress(ValueError, RecursionError, OSError, HTTPException):
        if isinstance(value := json.loads(response.read(MAX_JSON_BYTES)), dict):
            return value
    return {}


def _body(prompt: Prompt, settings: Settings) -> bytes:
    """With the settings that are not at their defaults, and every image as a data: URL."""

    def inline(source: object) -> object:
        return source if str(source).startswith("data:") else embed(source, settings.fetch_images)

    def inline_part(source: object, is_result: bool) -> list[ContentPart]:
        return [image_part(inline(source))]

    table = declared(Settings)
    given = {name: x for name, x in vars(settings).items() if x != table[name].default}
    if images := given.pop("images", None):
        given["images"] = list(map(inline, images))
    sent = prompt if isinstance(prompt, str) else convert_images(list(prompt), inline_part)
    if len(body := json.dumps({"prompt": sent, "settings": given}).encode()) > MAX_JSON_BYTES:
        raise TooLongError(
            f"A served model takes {MAX_JSON_BYTES // 2**20} MiB at once, images included.\n"
            "Send less, or load the model in this process with --keep-alive 0."
        )
    return body
