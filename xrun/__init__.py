"""Run language models on Intel GPUs. Start with `xrun.load`."""

from importlib import import_module
from typing import TYPE_CHECKING

from xrun.errors import IncompleteError, ModelError, RunError, UsageError, XrunError

if TYPE_CHECKING:
    from xrun.answer.completion import Completion
    from xrun.answer.events import Reasoning, Text, ToolCall
    from xrun.answer.reasoning import Piece
    from xrun.answer.stream import Stream
    from xrun.api import LLM, load, make_plan

__all__ = [
    "LLM",
    "Completion",
    "IncompleteError",
    "ModelError",
    "Piece",
    "Reasoning",
    "RunError",
    "Stream",
    "Text",
    "ToolCall",
    "UsageError",
    "XrunError",
    "load",
    "make_plan",
]

# Imported on first use, since torch takes seconds to load.
_LAZY = {
    "LLM": "xrun.api",
    "load": "xrun.api",
    "make_plan": "xrun.api",
    "Completion": "xrun.answer.completion",
    "Piece": "xrun.answer.reasoning",
    "Stream": "xrun.answer.stream",
    "Reasoning": "xrun.answer.events",
    "Text": "xrun.answer.events",
    "ToolCall": "xrun.answer.events",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("xrun")
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'xrun' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
