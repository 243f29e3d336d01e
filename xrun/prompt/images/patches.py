"""Splits images into a vision tower's input patches, with transformers' Pillow image processors."""

import hashlib
import threading

import numpy as np
import PIL.Image

from xrun.checkpoint import Checkpoint
from xrun.engine.request import Image
from xrun.errors import ModelError
from xrun.io.image_files import ImageError, ImageFile
from xrun.models.vision.image_layout import Grid, ImageLayout
from xrun.prompt.images.decoding import ImagePages

_MAX_ASPECT_RATIO = 200  # the limit that transformers' image processors enforce
_CACHE_BYTES, _CACHE_FILES = 256 * 2**20, 4096
_SETTINGS = (
    *("size", "min_pixels", "max_pixels", "resample"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)


class Patcher:
    """Resizes an image to a whole number of patches within `max_pixels`, and splits it up."""

    def __init__(self, checkpoint: Checkpoint, layout: ImageLayout, max_pixels: int) -> None:
        saved = checkpoint.read_json("processor_config.json").get("image_processor")
        saved = saved or checkpoint.read_json("preprocessor_config.json")
        try:
            settings = {key: saved[key] for key in _SETTINGS if saved.get(key) is not None}
            # The vision tower's weights fix the patch and merge sizes, whatever the config says.
            settings |= {"patch_size": layout.patch, "merge_size": layout.merge}
            self._processor = processor = layout.processor(settings)
            self._side: int = processor.patch_size * processor.merge_size
            self._max_pixels: int = min(processor.size.longest_edge, max_pixels)
            self._min_pixels: int = min(processor.size.shortest_edge, self._max_pixels)
            if self._min_pixels < 1:
                raise ValueError("its sizes must be positive")
            trial = self.patches(PIL.Image.new("RGB", (1, 1)), (layout.merge, layout.merge))
            if not np.isfinite(trial.pixels).all():
                raise ValueError("it gives values that are not finite")
        except (TypeError, ValueError, AttributeError) as error:
            raise ModelError(
                f"The preprocessor_config.json of {checkpoint.name} is faulty: {error}.\n"
                "Fetch it again, or remove it to use the family's defaults."
            ) from error

    def grid(self, page: PIL.Image.Image, name: str) -> Grid:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        if max(page.size) > _MAX_ASPECT_RATIO * min(page.size):
            raise ImageError(
                f"{name} is {page.width} x {page.height}: one side is more than "
                f"{_MAX_ASPECT_RATIO} times the other.\nCut it into pieces."
            )
        side, merge = self._side, self._processor.merge_size
        limits = self._min_pixels, self._max_pixels
        # Qwen's and HunyuanOCR's image processors both resize as Qwen2-VL's `smart_resize` does.
        height, width = smart_resize(page.height, page.width, side, *limits)
        rows, columns = height // side, width // side
        # Rounding up a small or thin image can exceed the pixels that memory was planned for.
        while rows * columns > max(1, self._max_pixels // side**2):
            rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
        return rows * merge, columns * merge

    def patches(self, page: PIL.Image.Image, grid: Grid) -> Image:
        """Resize an image to `grid` and split it into patches. The caller sets `Image.start`."""
        patch = self._processor.patch_size
        page = page.resize((grid[1] * patch, grid[0] * patch), self._processor.resample)
        result = self._processor(images=[page], do_resize=False, return_tensors="np")
        pixels = np.ascontiguousarray(result["pixel_values"], dtype=np.float32)
        _, height, width = map(int, result["image_grid_thw"][0])
        digest = hashlib.sha256(f"{height}x{width}".encode())
        digest.update(pixels.data)
        return Image(0, pixels, (height, width), int.from_bytes(digest.digest()[:8]) >> 2)


class ImageReader:
    """An LRU cache of preprocessed images, so that a conversation decodes each image once."""

    def __init__(self, patcher: Patcher) -> None:
        self._patcher, self._lock = patcher, threading.Lock()
        # For each image file: its pages' patch grids, their patches if requested, and a byte count.
        self._cache: dict[object, tuple[list[Grid], list[Image], int]] = {}
        self._cached_bytes = 0

    def read(self, file: ImageFile, cut: bool = False) -> tuple[list[Grid], list[Image]]:
        """Return each page's patch grid and, if `cut` is set, its patches.

        The grids alone are enough to count a prompt's tokens.
        """
        # The cache key is the content and not the path, since a file can change between requests.
        key = hashlib.sha256(file.data).digest(), file.page
        grids, patches, _ = self._cache.get(key, ([], [], 0))
        if not grids or (cut and not patches):
            grids, patches = [], []
            for page in ImagePages(file):
                grids.append(self._patcher.grid(page, file.name))
                if cut:
                    patches.append(self._patcher.patches(page, grids[-1]))
        size = sum(each.pixels.nbytes for each in patches) + _CACHE_BYTES // _CACHE_FILES
        with self._lock:
            self._cached_bytes += size - self._cache.pop(key, ([], [], 0))[2]
            self._cache[key] = grids, patches, size
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.pop(next(iter(self._cache)))[2]
        return grids, patches
