"""Run language models on Intel GPUs. Start with `xrun.load`."""

from importlib import import_module
from typing import TYPE_CHECKING

from xrun.errors import IncompleteError, ModelError, RunError, UsageError, XrunError

if TYPE_CHECKING:
    from xrun.answer.completion import Completion as Completion
    from xrun.answer.events import Reasoning as Reasoning
    from xrun.answer.events import Text as Text
    from xrun.answer.events import ToolCall as ToolCall
    from xrun.answer.reasoning import Piece as Piece
    from xrun.answer.stream import Stream as Stream
    from xrun.api import LLM as LLM
    from xrun.api import load as load
    from xrun.api import make_plan as make_plan

# These names are imported on first use, since torch takes seconds to load.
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
__all__ = ["IncompleteError", "ModelError", "RunError", "UsageError", "XrunError"]
__all__ += list(_LAZY)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("xrun")
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'xrun' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
