"""Converts errors to and from JSON, so that an xrun client can re-raise a server's error."""

from typing import Any

from xrun import errors
from xrun.errors import KEYWORDS, ErrorText, RunError, XrunError
from xrun.fields import Object

OVERFLOW = "context_length_exceeded"
_KINDS: dict[str, type[XrunError]] = {
    name: kind for name, kind in vars(errors).items() if hasattr(kind, "exit_code")
}


def error_to_json(error: XrunError) -> dict[str, Any]:
    """Serialize an error.

    Option names in its message are split out as separate parts, so that the receiver can spell them
    as flags, keywords or request fields.
    """
    kind = next(each for each in type(error).__mro__ if each in _KINDS.values())
    parts = error.render({flag: f"\0{flag}\0" for flag in KEYWORDS}).split("\0")
    return {"kind": kind.__name__, "parts": parts, "param": error.param, "code": error.code}


def error_from_json(data: Object) -> XrunError:
    template = "".join(
        f"{{{part}}}" if part in KEYWORDS else part.replace("{", "{{").replace("}", "}}")
        for part in data["parts"]
    )
    kind = _KINDS.get(data["kind"], RunError)
    return kind(ErrorText(template), param=data["param"], code=data["code"])
