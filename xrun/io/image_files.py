"""Where an image comes from: a path, a URL, bytes, or an image that Pillow has opened."""

import base64
import io
import os
import re
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from xrun.errors import UsageError, first_line

if TYPE_CHECKING:
    from xrun.prompt.images.decoding import ImagePages

MAX_IMAGE_BYTES = 128 * 2**20
FETCH_SECONDS = 30.0
MOST_REDIRECTS = 5

_URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_PAGE = re.compile(r"(.*)#([0-9]{1,6})", re.DOTALL)
_SIGNATURES = {
    "png": re.compile(rb"\x89PNG"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "tiff": re.compile(rb"II[*+]\0|MM\0[*+]"),
}
# These are no texts even when they cannot be read as images, and the error should say so.
_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".gif", ".bmp", ".heic", ".avif", ".pdf"}
)


@dataclass(frozen=True)
class ImageFile:
    """An encoded image. `page` counts from 1, and None is every page."""

    name: str = field(compare=False)
    data: bytes = field(repr=False)
    page: int | None = None

    @property
    def data_url(self) -> str:
        page = "" if self.page is None else f"#{self.page}"
        payload = base64.b64encode(self.data).decode()
        return f"data:image/{image_format(self.data)};base64,{payload}{page}"

    def open(self) -> "ImagePages":
        from xrun.prompt.images.decoding import ImagePages

        if kind := image_format(self.data):
            return ImagePages(self.name, self.data, kind)
        if self.data.startswith(b"%PDF"):
            raise UsageError(
                f"{self.name} is a PDF. Make images of it first: pdftoppm -r 150 -png FILE page"
            )
        cause = "is not a PNG, JPEG, WebP or TIFF image" if self.data else "is empty"
        raise UsageError(f"{self.name} {cause}. Convert it to PNG, or give another image.")


def image_format(start: bytes) -> str | None:
    """Which of the four formats a file's first 12 bytes announce."""
    return next((name for name, pattern in _SIGNATURES.items() if pattern.match(start)), None)


def is_image(name: str) -> bool:
    name, _ = locate_page(name)
    if name == "-" or not os.path.isfile(name):  # noqa: PTH113 (it never raises)
        return False
    try:
        with Path(name).open("rb") as file:
            return Path(name).suffix.lower() in _SUFFIXES or bool(image_format(file.read(12)))
    except OSError:
        return False


def read_image(source: object, *, fetch: bool = False, pipes: bool = False) -> ImageFile:
    """Read the bytes. `fetch` allows the network, and `pipes` files that might never end."""
    if isinstance(source, ImageFile):
        return source
    if isinstance(source, bytes | bytearray):
        return _within_limit("The image", bytes(source))
    if isinstance(source, os.PathLike):
        return _read_path(os.fspath(source), pipes)
    if not isinstance(source, str):
        return _from_pillow(source)
    if source[:5].lower() == "data:":
        return _read_data_url(source)
    if url := _URL.match(source):
        return _read_url(source, url[1].lower(), fetch)
    return _read_path(source, pipes)


def locate_page(location: str) -> tuple[str, int | None]:
    """The path and the page in `scan.tif#3`, unless a file has that very name."""
    return (location, None) if os.path.lexists(location) else _split_page(location)


def _read_path(location: str, pipes: bool) -> ImageFile:
    location, page = locate_page(location)
    name = location if len(location) <= 200 else f"{location[:40]}..."
    try:
        path = Path(os.path.expanduser(location))  # noqa: PTH111
        if not pipes and path.exists() and not path.is_file():
            raise UsageError(f"{name or 'An empty path'} is not a regular file. Name an image.")
        with path.open("rb") as file:
            return _within_limit(name, file.read(MAX_IMAGE_BYTES + 1), page)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a valid path"
        raise UsageError(
            f"The image {name} cannot be read: {cause}. Give a path, or a data: URL."
        ) from error


def _read_data_url(url: str) -> ImageFile:
    url, page = _split_page(url)
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            data = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError as error:
        raise UsageError(
            "The image's data: URL is not valid base64. Write it as data:image/png;base64,..."
        ) from error
    return _within_limit("The image in a data: URL", data, page)


def _read_url(url: str, scheme: str, fetch: bool) -> ImageFile:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise UsageError(f"The image's URL is not valid: {error}.") from error
    if scheme == "file" and parts.netloc in ("", "localhost"):
        page_mark = f"#{parts.fragment}" if parts.fragment else ""
        return _read_path(unquote(parts.path) + page_mark, pipes=False)
    # Errors end up in logs, and a URL's user and query often hold secrets.
    name = f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"[:200]
    if scheme not in ("http", "https"):
        raise UsageError(f"{name} cannot be read. Give a path, or a data: or http(s) URL.")
    if not fetch:
        raise UsageError(
            f"{name} is on the network, and xrun fetches no image unasked.\n"
            "Pass --fetch-images, or download it and give its path."
        )
    import httpx2

    url, page = _split_page(url)
    try:
        return _within_limit(name, _download(url), page)
    except (TimeoutError, httpx2.TimeoutException):
        cause = f"it took more than {FETCH_SECONDS:g} s"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        cause = first_line(error)
    raise UsageError(f"{name} cannot be fetched: {cause}.\nCheck the URL, or give a path.")


def _download(url: str) -> bytes:
    """The body, cut off soon after the limit."""
    import httpx2

    deadline, body = monotonic() + FETCH_SECONDS, bytearray()
    # A compressed body, or that of a redirect which httpx follows, would be read past the limit.
    with httpx2.Client(timeout=FETCH_SECONDS, headers={"Accept-Encoding": "identity"}) as client:
        request = client.build_request("GET", url)
        for _ in range(MOST_REDIRECTS + 1):
            with closing(client.send(request, stream=True)) as response:
                if response.next_request:
                    request = response.next_request
                    continue
                if not response.is_success:
                    raise OSError(f"the server answered with status {response.status_code}")
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) > MAX_IMAGE_BYTES:
                        break
                    if monotonic() > deadline:
                        raise TimeoutError
                return bytes(body)
    raise OSError(f"it redirects more than {MOST_REDIRECTS} times")


def _from_pillow(source: object) -> ImageFile:
    from PIL import Image

    from xrun.prompt.images.decoding import upright_rgb

    if not isinstance(source, Image.Image):
        raise UsageError(
            f"An image is a path, a URL, bytes or a Pillow image, not {type(source).__name__}."
        )
    buffer = io.BytesIO()
    upright_rgb(source, "The Pillow image").save(buffer, "TIFF")
    return ImageFile("The Pillow image", buffer.getvalue())


def _split_page(location: str) -> tuple[str, int | None]:
    match = _PAGE.fullmatch(location)
    return (match[1], int(match[2])) if match else (location, None)


def _within_limit(name: str, data: bytes, page: int | None = None) -> ImageFile:
    if len(data) > MAX_IMAGE_BYTES:
        raise UsageError(
            f"{name} is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB. "
            "Compress it, scale it down or split it into pages."
        )
    return ImageFile(name, data, page)
