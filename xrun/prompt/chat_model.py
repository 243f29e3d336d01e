"""What `xrun chat` needs of a model. `LLM` meets it, and so does the client of a server."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from xrun.answer.completion import Completion, Message
from xrun.answer.reasoning import Piece
from xrun.prompt.messages import Prompt
from xrun.settings import Settings


class ModelInfo(NamedTuple):
    """Plain data, which can travel as JSON."""

    context: int
    vision: bool
    description: str
    plan: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    template: str
    load_s: float


class ChatStream(Protocol):
    """What it needs of a `Stream`."""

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
