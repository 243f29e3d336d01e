"""Fetching an image over http(s), within limits on size and time."""

import threading
from concurrent.futures import Future
from contextlib import closing
from time import monotonic

import httpx2

from xrun.errors import UsageError, first_line

SECONDS = 30.0
MOST_REDIRECTS = 5


class _RefusedError(Exception):
    pass


def download(url: str, name: str, limit: int) -> bytes:
    """Return the body, cut off soon after it passes `limit` bytes."""
    body: Future[bytes] = Future()

    def work() -> None:
        try:
            body.set_result(_get(url, limit))
        except Exception as error:
            body.set_exception(error)

    # The library times each read alone, so only a thread can hold a slow server to one deadline.
    threading.Thread(target=work, daemon=True).start()
    try:
        return body.result(SECONDS)
    except (TimeoutError, httpx2.TimeoutException):
        cause = f"it took more than {SECONDS:g} s"
    except (_RefusedError, httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        cause = first_line(error)
    raise UsageError(f"{name} cannot be fetched: {cause}.\nCheck the URL, or give a path.")


def _get(url: str, limit: int) -> bytes:
    deadline = monotonic() + SECONDS
    # A compressed body, or that of a redirect, would be read past the limit.
    with httpx2.Client(timeout=SECONDS, headers={"Accept-Encoding": "identity"}) as client:
        request = client.build_request("GET", url)
        for _ in range(MOST_REDIRECTS + 1):
            with closing(client.send(request, stream=True)) as response:
                if response.next_request is None:
                    return _read(response, limit, deadline)
                request = response.next_request
    raise _RefusedError(f"it redirects more than {MOST_REDIRECTS} times")


def _read(response: httpx2.Response, limit: int, deadline: float) -> bytes:
    if not response.is_success:
        raise _RefusedError(f"the server answered with status {response.status_code}")
    body = bytearray()
    for chunk in response.iter_raw():
        body += chunk
        if len(body) > limit:
            break
        if monotonic() > deadline:
            raise TimeoutError
    return bytes(body)
