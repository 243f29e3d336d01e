"""What `xrun chat` and a server say to each other, as JSON. It is no public interface."""

from dataclasses import asdict
from typing import Any

from xrun import errors
from xrun.answer.acceptance import DraftStats
from xrun.answer.completion import Completion, Timings, Usage
from xrun.answer.events import End, Event, PromptProgress, Reasoning, Text, ToolCall
from xrun.errors import RunError, XrunError
from xrun.fields import Object

VERSION = 1  # Raise it with any change to these forms, `ModelInfo` and `Completion` included.
PREFIX = "/xrun/"

_EVENTS = {kind.__name__: kind for kind in (PromptProgress, Reasoning, Text, ToolCall)}


def write_error(error: XrunError) -> dict[str, Any]:
    """With its flags as they were written, for the client to spell."""
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    facts = {"message": error.args[0], "param": error.param, "code": error.code}
    return {"failure": {"kind": kind.__name__, **facts}}


def read_error(failure: Object) -> XrunError:
    kinds = {name: x for name, x in vars(errors).items() if hasattr(x, "exit_code")}
    kind: type[XrunError] = kinds.get(failure["kind"], RunError)
    return kind(failure["message"], param=failure["param"], code=failure["code"])


def write_event(event: Event | None) -> dict[str, Any]:
    """An event that the client has no use for is only a sign of life."""
    if isinstance(event, End):
        return {"event": "End", "completion": asdict(event.completion)}
    name = type(event).__name__
    return {"event": name, "fields": event} if name in _EVENTS else {}


def read_event(data: Object) -> Event | None:
    if "failure" in data:
        raise read_error(data["failure"])
    if "event" not in data:
        return None
    if data["event"] != "End":
        event: Event = _EVENTS[data["event"]](*data["fields"])
        return event
    fields = dict(data["completion"])
    for name, kind in (("usage", Usage), ("timings", Timings), ("speculation", DraftStats)):
        fields[name] = fields[name] and kind(**fields[name])
    return End(Completion(**fields), None)
