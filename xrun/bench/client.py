"""Requests to an OpenAI-style server.

http.client is used for its small cost a chunk, since the server often shares this CPU. It also
follows no redirect and no proxy, so the key and the load go only where the user said.
"""

import json
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from xrun.errors import RunError, UsageError, first_line

CONNECT_S = 10
SILENCE_S = 600  # as OpenAI's clients allow
_KINDS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_MOST_BYTES = 2**24  # of a reply or an event


class RefusedError(RunError):
    """A reply whose status is not 200."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class BenchClient:
    """Each request has a connection of its own, and any thread may send one."""

    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            self._kind = _KINDS[parts.scheme]
            self._address = parts.hostname or "", parts.port or self._kind.default_port
            if not parts.hostname or "@" in parts.netloc or parts.query:
                raise ValueError
        except (KeyError, ValueError):  # The message leaves out the URL, which may hold a secret.
            raise UsageError(
                "--base-url must be like http://127.0.0.1:8000/v1, with no password or query.\n"
                "A key goes in --api-key."
            ) from None
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"
        self._key = (key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise UsageError("--api-key holds a character that no header can carry. Check it.")
        self._sockets: set[socket.socket] = set()

    def ask(self, path: str, body: object = None) -> Any:
        """The reply's JSON, or None if it is something else."""
        with self.response(path, body) as response:
            return _parse(response.read(_MOST_BYTES))

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a completion, as they come. Comments are left out."""
        with self.response("/v1/completions", body) as response:
            rest = b""
            while len(rest) < _MOST_BYTES and (data := response.read1(2**16)):
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or not (text := line[5:].strip()):
                        continue
                    if text == b"[DONE]":
                        return
                    if not isinstance(chunk := _parse(text), dict) or chunk.get("error"):
                        raise RunError(f"The server said: {self._reason(text)}")
                    yield chunk

    @contextmanager
    def response(self, path: str, body: object = None) -> Iterator[HTTPResponse]:
        with self.sent(path, body) as connection, connection.getresponse() as response:
            if (status := response.status) in (401, 403) and not self._key:
                fix = "If it wants a key, give --api-key or set XRUN_API_KEY."
            else:
                fix = "Check --api-key or XRUN_API_KEY." if status == 401 else ""
            if status != 200:
                reason = self._reason(response.read(_MOST_BYTES)) or response.reason
                message = f"{self.url}{path} answered {status}: {reason}\n{fix}"
                raise RefusedError(message.strip(), status)
            yield response

    @contextmanager
    def sent(self, path: str, body: object = None) -> Iterator[HTTPConnection]:
        """Leaving the block hangs up."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        try:
            with closing(self._kind(*self._address, timeout=CONNECT_S)) as connection:
                connection.request(method, self._prefix + path, data, headers)
                (own := connection.sock).settimeout(SILENCE_S)
                self._sockets.add(own)
                try:
                    yield connection
                finally:
                    self._sockets.discard(own)
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", "") or first_line(repr(error))
            raise RunError(
                f"The connection to {self.url} failed: {self._without_key(cause)}.\n"
                "Check that the server is running, and --base-url."
            ) from error

    def hang_up(self) -> None:
        for each in self._sockets.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _reason(self, data: bytes) -> str:
        match _parse(data):
            case {"error": {"message": text}} | {"error": text} | {"message": text}:
                return first_line(self._without_key(str(text)))
        text = data.decode(errors="replace").strip()
        return "" if text.startswith("<") else first_line(self._without_key(text))

    def _without_key(self, text: str) -> str:
        """Some servers quote it, and errors are saved."""
        return text.replace(self._key, "[key]") if self._key else text


def _parse(data: bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(data.decode(errors="replace"))
