"""An error as JSON, for another xrun process that reports it as its own."""

from typing import Any

from xrun import errors
from xrun.errors import RunError, XrunError
from xrun.fields import Object

_KINDS: dict[str, type[XrunError]] = {
    name: kind for name, kind in vars(errors).items() if hasattr(kind, "exit_code")
}


def error_to_json(error: XrunError) -> dict[str, Any]:
    """The error's class gives its exit code, and its message names options by their flags."""
    kind = next(each for each in type(error).__mro__ if each in _KINDS.values())
    message = error.render({})
    return {"kind": kind.__name__, "message": message, "param": error.param, "code": error.code}


def error_from_json(data: Object) -> XrunError:
    kind = _KINDS.get(data["kind"], RunError)
    return kind(data["message"], param=data["param"], code=data["code"])
