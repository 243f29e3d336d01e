"""The HTTP client of an OpenAI-style server, over TCP or a Unix socket.

Requests go straight to httpx2's transport, so they follow no redirect and use no proxy: the key
and the prompt go only where the user said. Each request has a connection of its own, and any
thread may send one.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Self

import httpx2

from xrun.errors import RunError, UsageError, first_line

CONNECT_S = 10
SILENCE_S = 600  # as long as OpenAI's clients wait
_MOST_BYTES = 2**25  # of a JSON reply or of one event

# Opens a context in which the path of a Unix socket is valid.
SocketPath = Callable[[], AbstractContextManager[str | None]]


class UnreachableError(RunError):
    """The connection could not be made, or was lost or silent for too long."""


class NotHttpError(UnreachableError):
    """Another kind of program listens at the address."""


class RefusedError(RunError):
    """The server answered with an error. `details` is the `error` object of its JSON, if any."""

    def __init__(self, message: str, status: int, details: dict[str, Any]) -> None:
        super().__init__(message)
        self.status, self.details = status, details


class Client:
    def __init__(
        self,
        url: str,
        key: str | None = None,
        *,
        option: str = "--server",
        socket: SocketPath = nullcontext,
        name: str = "",
    ) -> None:
        """The URL may leave out its scheme, and may end in /v1.

        Errors call the server `name`, and tell the user to check `option`, which gave the URL.
        """
        address = _parse_url(url.strip(), option)
        self.url = str(address).rstrip("/").removesuffix("/v1")
        self.name = name or f"The server at {address.netloc.decode()}"
        self.key = (key or "").strip()
        if not (self.key.isascii() and self.key.isprintable()):
            raise UsageError(
                "The API key must be printable ASCII. Check $XRUN_API_KEY or --api-key."
            )
        self._option, self._socket = option, socket
        # Loading the certificates is slow, and only https needs them.
        self._tls = httpx2.create_ssl_context(verify=address.scheme == "https")

    def ask(self, path: str, body: object = None) -> Any:
        """Return the JSON of the response, or None if it holds something else."""
        with self.send(path, body) as response:
            return response.json()

    def stream(self, path: str, body: object) -> Iterator[dict[str, Any]]:
        """Yield the response's events. Closing the iterator hangs up."""
        with self.send(path, body) as response:
            yield from response.events()

    def send(
        self, path: str, body: object = None, silence_s: float = SILENCE_S
    ) -> "ServerResponse":
        """GET, or POST the body as JSON, and wait for the headers. Any status but 200 raises."""
        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        timeout = httpx2.Timeout(silence_s, connect=min(CONNECT_S, silence_s))
        request = httpx2.Request(
            "GET" if body is None else "POST",
            self.url + path,
            headers=headers,
            content=body,
            extensions={"timeout": timeout.as_dict()},
        )
        with self.connection_errors(), self._socket() as socket:
            transport = httpx2.HTTPTransport(verify=self._tls, uds=socket)
            raw = transport.handle_request(request)
        raw.request = request
        response = ServerResponse(self, raw, transport)
        if raw.status_code == 200:
            return response
        with response:
            reason, details = self.describe_error(response.text())
        message = f"{self.url}{path} answered {raw.status_code}: {reason or raw.reason_phrase}"
        if raw.status_code in (401, 403) and not self.key:
            message += "\nIf it wants a key, give --api-key or set XRUN_API_KEY."
        elif raw.status_code == 401:
            message += "\nCheck --api-key or XRUN_API_KEY."
        raise RefusedError(message, raw.status_code, details)

    @contextmanager
    def connection_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.HTTPError, OSError, UnicodeError) as error:
            cause = self._without_key(_root_cause(error))
            is_garbled = isinstance(error, httpx2.RemoteProtocolError) and "illegal" in cause
            kind = NotHttpError if is_garbled else UnreachableError
            raise kind(
                f"{self.name} does not answer: {cause}.\n"
                f"Check that the server is running, and {self._option}."
            ) from error

    def describe_error(self, text: str) -> tuple[str, dict[str, Any]]:
        """Return the reason that an error's body gives, and its `error` object."""
        match _parse_json(text):
            case {"error": {"message": message} as details}:
                return first_line(self._without_key(str(message))), details
            case {"error": message} | {"message": message}:
                text = str(message)
        is_html = text.lstrip().startswith("<")
        return "" if is_html else first_line(self._without_key(text)), {}

    def _without_key(self, text: str) -> str:
        """Some servers quote the key in their errors, and `xrun bench` saves errors."""
        return text.replace(self.key, "[key]") if self.key else text


class ServerResponse:
    """A response whose body has not been read yet. Closing it hangs up."""

    def __init__(self, client: Client, raw: httpx2.Response, transport: httpx2.HTTPTransport):
        self._client, self._raw, self._transport = client, raw, transport

    def text(self) -> str:
        data = bytearray()
        with self._client.connection_errors():
            for chunk in self._raw.iter_bytes():
                data += chunk
                if len(data) > _MOST_BYTES:
                    break
        return data.decode(errors="replace")

    def json(self) -> Any:
        return _parse_json(self.text())

    def events(self, most_bytes: int | None = _MOST_BYTES) -> Iterator[dict[str, Any]]:
        """Yield the JSON of each server-sent event until [DONE]. An error event raises."""
        self._raw.headers["Content-Type"] = "text/event-stream"  # Not every server says so.
        with self._client.connection_errors():
            for event in httpx2.EventSource(self._raw, most_bytes):
                data = event.data.strip()
                if data == "[DONE]":
                    return
                chunk = _parse_json(data)
                if isinstance(chunk, dict) and not chunk.get("error"):
                    yield chunk
                elif data:
                    reason, details = self._client.describe_error(data)
                    raise RefusedError(f"The server said: {reason}", 200, details)

    def close(self) -> None:
        self._raw.close()
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _parse_url(url: str, option: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, ValueError):
        address = httpx2.URL(url if "://" in url else f"http://{url}")
        is_http = address.scheme in ("http", "https") and (address.port or 0) < 2**16
        has_host = address.host and "%" not in address.host
        if is_http and has_host and not (address.userinfo or address.query or address.fragment):
            return address
    # The message leaves out the URL, which may hold a secret.
    raise UsageError(
        f"{option} takes an address such as http://127.0.0.1:8000, with no password or query.\n"
        "A key goes in --api-key."
    )


def _root_cause(error: BaseException) -> str:
    """httpx2 wraps the system's error, whose own words are the clearest."""
    while inner := error.__cause__ or error.__context__:
        if isinstance(error, OSError):
            break
        error = inner
    return (getattr(error, "strerror", "") or first_line(error)).rstrip(".")


def _parse_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
