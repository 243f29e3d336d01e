"""Photos and scans as a viewer shows them: upright, in 8-bit RGB, on white."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from xrun.errors import UsageError, XrunError, XrunWarning

# More than a 108-megapixel photo, or an A3 page at 600 dpi.
MAX_DECODED_PIXELS = 120_000_000
MAX_PAGES = 10_000

_TAGS = ExifTags.Base
_THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF's NewSubfileType.


class ImagePages:
    """An opened file. No pixels are decoded until a page is read."""

    def __init__(self, name: str, data: bytes, kind: str) -> None:
        self._name = name
        with _blaming(name):
            # Naming the format keeps Pillow's other decoders, Ghostscript among them, from running.
            self._image = Image.open(io.BytesIO(data), formats=[kind.upper()])
            self._frames = _tiff_pages(self._image, data, name) if kind == "tiff" else [0]

    def __len__(self) -> int:
        return len(self._frames)

    def read(self, chosen: int | None) -> Iterator[Image.Image]:
        """Decode the chosen page, or each in turn."""
        name, image = self._name, self._image
        if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
            warnings.warn(f"{name} is animated. Only its first frame is read.", XrunWarning, 2)
        if chosen is not None and not 1 <= chosen <= len(self):
            raise UsageError(f"{name} has no page {chosen}. Its pages are 1 to {len(self)}.")
        for page, frame in enumerate(self._frames, 1):
            if chosen in (None, page):
                place = f"{name} (page {page})" if len(self) > 1 else name
                with _blaming(place):
                    image.seek(frame)
                yield upright_rgb(image, place)


def upright_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_DECODED_PIXELS:
        raise _too_large(f"{name}, at {image.width} x {image.height},")
    if not image.width * image.height:
        raise UsageError(f"{name} has no pixels. Give another image.")
    with _blaming(name):
        image.load()  # This turns a TIFF upright, and drops its tag.
        tags = getattr(image, "tag_v2", {})
        image = image.copy()
        with suppress(Exception):  # Cameras write broken EXIF. In place, the turn comes first.
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(image, tags)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")


class _WholeReads(io.BytesIO):
    def read(self, size: int | None = -1) -> bytes:
        if len(data := super().read(size)) < (size or 0):
            raise ValueError("it is cut short")
        return data


def _tiff_pages(image: Any, data: bytes, name: str) -> list[int]:
    pages, whole = [], _WholeReads(data)
    for frame in count():
        try:
            image.seek(frame)
        except EOFError:
            break
        if frame == MAX_PAGES:
            raise UsageError(f"{name} has more than {MAX_PAGES:,} pages. Split it.")
        # Pillow only warns when a page's directory is cut, and the later pages vanish.
        whole.seek(image.tag_v2.offset)
        image.tag_v2.load(whole)
        if not image.getexif().get(_TAGS.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            pages.append(frame)
    return pages or [0]


def _eight_bits(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Scale deep grey. Pillow would clip it at 255, which leaves a white page."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        black, white = 0.0, 2.0 ** tags.get(_TAGS.BitsPerSample, (16,))[0] - 1
    else:  # Signed, 32-bit and floating-point samples have no agreed white.
        black, white = min(float(values.min()), 0.0), max(float(values.max()), 1.0)
    if tags.get(_TAGS.PhotometricInterpretation) == 0:
        black, white = white, black
    if isinstance(clear := image.info.get("transparency"), int):
        values[values == clear] = white
    values -= black
    values *= 255 / (white - black)
    return Image.fromarray(values.round().astype(np.uint8))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except XrunError:
        raise
    except Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except Exception as error:  # Decoders raise errors of many kinds for a bad file.
        cause = " ".join(str(error).split()).rstrip(".")[:120] or type(error).__name__
        if isinstance(error, UnidentifiedImageError):
            cause = "its header cannot be read"
        raise UsageError(
            f"{name} is damaged: {cause}.\nCopy it again, or save it anew as PNG."
        ) from error


def _too_large(name: str) -> UsageError:
    return UsageError(f"{name} is past the limit of {MAX_DECODED_PIXELS:,} pixels. Scale it down.")
