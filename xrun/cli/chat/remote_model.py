"""A served model, as `xrun chat` uses it. Every warm call waits for this file's imports."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from xrun.answer.calls import Call
from xrun.answer.completion import Completion, Message, assistant_message
from xrun.answer.events import End, PromptProgress, Reasoning, Text, ToolCall
from xrun.answer.reasoning import Piece
from xrun.client import Client, NotHttpError, RefusedError, ServerResponse, UnreachableError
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


class RemoteStream:
    """Closing it hangs up, which frees its slot."""

    def __init__(self, response: ServerResponse, name: str) -> None:
        self.completion: Completion | None = None
        self.close = response.close
        self._events, self._name = response.events(None), name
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
        data = None
        with suppress(UnreachableError):
            data = next(self._events, None)
        if data is None:
            raise RunError(f"{self._name} was lost during this answer. Ask again.")
        match read_event(data):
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

    def __init__(self, client: Client, model: str | None = None) -> None:
        self.client, self.model, self._name = client, model, client.name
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
        return RemoteStream(self.send(PREFIX + "answer", prepared), self._name)

    def load_weights(self) -> None:
        """A server listens only once it has."""

    def enable_vision(self) -> None:
        raise UsageError(f"{self._name} has not loaded a vision tower. Send only text.")

    def _ask(self, route: str, body: bytes | None = None) -> dict[str, Any]:
        with self.send(PREFIX + route, body) as response:
            reply = response.json()
        if not isinstance(reply, dict):
            raise self._stranger()
        for warning in reply.get("warnings", ()):
            warn_about_prompt(warning)
        return reply

    def send(self, path: str, body: bytes | None) -> ServerResponse:
        try:
            return self.client.send(path, body, _SILENCE_S if body else _GREETING_S)
        except NotHttpError as error:
            raise self._stranger() from error
        except RefusedError as error:
            raise self._refusal(error.status, error.details) from error

    def _refusal(self, status: int, details: dict[str, Any]) -> XrunError:
        match status, details:
            case _, {"xrun": dict(failure)}:
                return read_error(failure)
            case 401, _:
                problem = "refuses this API key" if self.client.key else "wants an API key"
                return UsageError(f"{self._name} {problem}. Set $XRUN_API_KEY or --api-key.")
            case _, {"message": str(message)} if status not in (404, 405):
                kind = (
                    UnreachableError if status == 503 else RunError if status >= 429 else UsageError
                )
                return kind(f"{self._name} says: {first_line(message)}")
            case _ if status in (502, 503, 504):
                return UnreachableError(
                    f"{self._name} is down: its proxy gave the status {status}."
                )
        return self._stranger()

    def _stranger(self) -> UsageError:
        return UsageError(
            f"{self._name} is not xrun's, or is of another version.\n"
            "Give --server the address that this version's `xrun serve` prints."
        )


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
