"""What `xrun chat` needs of a model. `LLM` and `RemoteModel` both provide it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, runtime_checkable

from xrun.answer.completion import Completion, Message
from xrun.answer.reasoning import Piece
from xrun.prompt.messages import Prompt
from xrun.settings import Settings

# The version of the server's `xrun` extension. Raise it when `ModelInfo` or `Completion` changes.
EXTENSION_VERSION = 2


class ModelInfo(NamedTuple):
    """A model's facts, which a server sends as JSON."""

    context: int
    vision: bool
    description: str
    plan: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    template: str
    load_s: float


class ChatStream(Protocol):
    """The part of `Stream` that `xrun chat` uses."""

    @property
    def text(self) -> str: ...
    @property
    def reasoning(self) -> str | None: ...
    @property
    def message(self) -> Message: ...
    @property
    def completion(self) -> Completion | None: ...
    def prefill(self) -> Iterator[tuple[int, int]]: ...
    def pieces(self) -> Iterator[Piece]: ...
    def wait(self) -> Completion: ...
    def close(self) -> None: ...


class ChatModel(Protocol):
    @property
    def info(self) -> ModelInfo: ...
    def count(self, prompt: Prompt, settings: Settings) -> int: ...
    def prepare(self, prompt: Prompt, settings: Settings) -> Any: ...
    def start(self, prepared: Any) -> ChatStream: ...
    def load_weights(self) -> None: ...
    def enable_vision(self) -> None: ...


@runtime_checkable
class StartsIfFits(Protocol):
    """A model that can count, check and start a prompt in one call, to upload it only once."""

    def start_if_fits(self, prompt: Prompt, settings: Settings, room: int) -> ChatStream | None: ...
