"""Errors as HTTP has them, in the shape that each dialect's clients read."""

import re
from typing import Any

from starlette.responses import Response

from xrun.errors import RunError, UsageError, XrunError, lack_of_memory
from xrun.protocols.openai.request import FIELD_NAMES
from xrun.serve.wire import json_response

OVERFLOW = "context_length_exceeded"
_KINDS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class HttpError(XrunError):
    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message, code=code, param=param)
        self.status = status

    @property
    def fields(self) -> dict[str, Any]:
        """OpenAI's `error`. Anthropic's is a part of it."""
        return {
            "message": " ".join(str(self).splitlines()),
            "type": _KINDS.get(self.status, "api_error"),
            "param": self.param,
            "code": self.code,
        }

    def response(self, path: str) -> Response:
        body: dict[str, Any] = {"error": self.fields}
        if path.startswith("/v1/messages"):
            body["type"] = "error"
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: {"Retry-After": "1"},
            500: {"x-should-retry": "false"},  # The same request would fail the same way.
        }
        return json_response(body, self.status, headers.get(self.status))


def as_http(error: BaseException) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, Exception) and not isinstance(error, XrunError):
        # Its own words may quote the prompt, or the server's paths.
        error = lack_of_memory(error) or RunError(f"Unexpected {type(error).__name__}. Report it.")
    assert isinstance(error, XrunError)
    status = 400 if isinstance(error, UsageError) else 500
    return HttpError(status, str(error.respell(FIELD_NAMES)), error.code, error.param)


def overflow(error: UsageError, context: int) -> HttpError:
    """Agents shorten their history when they meet one of these phrases."""
    count = re.search(r"(more than )?(\d+) tokens", str(error))
    amounts = f": {count[2]} tokens > {context - 1} maximum" if count else ""
    if count and count[1]:
        amounts += ", and that is only its beginning"
    return HttpError(
        400,
        f"This model's maximum context length is {context} tokens, answer included, and the "
        f"prompt is too long{amounts}. Shorten it, or start the server with a larger "
        "--max-model-len.",
        OVERFLOW,
        "messages",
    )
