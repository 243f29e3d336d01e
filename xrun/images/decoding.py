"""Photos and scans as a viewer shows them: upright, in 8-bit RGB, on white."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from xrun.errors import UsageError, XrunError, XrunWarning
from xrun.images.source import ImageFile, image_format

# More than a 108-megapixel photo, or an A3 page at 600 dpi.
MAX_DECODED_PIXELS = 120_000_000
MAX_PAGES = 10_000

_TAGS = ExifTags.Base
_THUMBNAIL_OR_MASK = 0b101  # Bits of a TIFF's NewSubfileType.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def count_pages(file: ImageFile) -> int:
    """How many pages the whole file has. No pixels are decoded."""
    return len(_open(file)[1])


def read_pages(file: ImageFile) -> Iterator[Image.Image]:
    """Decode the chosen page, or each in turn."""
    image, frames = _open(file)
    if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
        warnings.warn(f"{file.name} is animated. Only its first frame is read.", XrunWarning, 2)
    if file.page is not None and not 1 <= file.page <= len(frames):
        raise UsageError(f"{file.name} has no page {file.page}. Its pages are 1 to {len(frames)}.")
    for page, frame in enumerate(frames, 1):
        if file.page in (None, page):
            name = f"{file.name} (page {page})" if len(frames) > 1 else file.name
            with _blaming(name):
                image.seek(frame)
            yield upright_rgb(image, name)


def upright_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_DECODED_PIXELS:
        raise _too_large(f"{name}, at {image.width} x {image.height},")
    if not image.width * image.height:
        raise UsageError(f"{name} has no pixels. Give another image.")
    with _blaming(name):
        image.load()  # This turns a TIFF upright, and drops its tag.
        turn = None
        with suppress(Exception):  # Cameras write broken EXIF around sound pixels.
            turn = _UPRIGHT.get(image.getexif().get(_TAGS.Orientation, 1))
        if image.mode.startswith(("I", "F")):
            image = _eight_bits(image)
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


def _open(file: ImageFile) -> tuple[Image.Image, list[int]]:
    """The image, and which of its frames are pages."""
    kind = image_format(file.data)
    if kind is None:
        if file.data.startswith(b"%PDF"):
            raise UsageError(
                f"{file.name} is a PDF. Make images of it first: pdftoppm -r 150 -png FILE page"
            )
        cause = "is not a PNG, JPEG, WebP or TIFF image" if file.data else "is empty"
        raise UsageError(f"{file.name} {cause}. Convert it to PNG, or give another image.")
    with _blaming(file.name):
        if kind == "tiff":
            # Pillow only warns when a page's directory is cut, and the later pages vanish.
            warnings.filterwarnings("error", "Truncated File|(Possibly c|C)orrupt EXIF")
        # Naming the format keeps Pillow's other decoders, Ghostscript among them, from running.
        image = Image.open(io.BytesIO(file.data), formats=[kind.upper()])
        return image, _tiff_pages(image, file.name) if kind == "tiff" else [0]


def _tiff_pages(image: Image.Image, name: str) -> list[int]:
    pages = []
    for frame in count():
        try:
            image.seek(frame)
        except EOFError:
            break
        if frame == MAX_PAGES:
            raise UsageError(f"{name} has more than {MAX_PAGES:,} pages. Split it.")
        if not image.getexif().get(_TAGS.NewSubfileType, 0) & _THUMBNAIL_OR_MASK:
            pages.append(frame)
    return pages or [0]


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey. Pillow would clip it at 255, which leaves a white page."""
    values = np.nan_to_num(np.array(image, dtype=np.float32), posinf=0, neginf=0)
    tags = getattr(image, "tag_v2", {})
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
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
