"""What `xrun chat` needs of a model. `LLM` meets it, and so can the client of a server."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from xrun.answer.stream import Stream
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


class ChatModel(Protocol):
    @property
    def info(self) -> ModelInfo: ...
    def count(self, prompt: Prompt, settings: Settings) -> int: ...
    def prepare(self, prompt: Prompt, settings: Settings) -> Any: ...
    def start(self, prepared: Any) -> Stream: ...
    def load_weights(self) -> None: ...
    def enable_vision(self) -> None: ...
