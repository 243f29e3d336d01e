"""Image inputs in the engine: validation, RoPE positions, prefix cache keys and vision encoding."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from xrun.engine.batch import ChunkImages, Span
from xrun.engine.executor import Executor, StoppedError
from xrun.engine.request import Image, Request
from xrun.errors import ErrorText, UsageError
from xrun.models.vision.image_layout import ImageEmbedding
from xrun.models.vision.tower import Tower
from xrun.plan import Plan


class PromptImages:
    def __init__(self, request: Request, plan: Plan) -> None:
        _check(request, plan)
        self._spans = [(x, x.start + plan.image_tokens(x.grid)) for x in request.images]
        assert plan.image_layout
        length, places = len(request.prompt), [(x.start, x.grid) for x in request.images]
        self._positions = plan.image_layout.positions(length + 1, places)
        # A generated token's RoPE position minus its index.
        self.offset = int(self._positions[length, 0]) - length

    def of_chunk(self, start: int, end: int, mtp: bool) -> ChunkImages:
        """Return the images and RoPE positions of a prefill chunk. MTP needs one token past it."""
        known, axes = self._positions.shape
        later = np.arange(max(start, known), end + 1, dtype=np.int32) + self.offset
        parts = self._positions[start : end + 1], later[:, None].repeat(axes, 1)
        places = [
            (image.start - start, stop - image.start, image.key)
            for image, stop in self._spans
            if image.start < end + mtp and start < stop
        ]
        return ChunkImages(np.concatenate(parts), places)

    def keyed(self, tokens: list[int]) -> list[int]:
        """For the prefix cache, replace each placeholder token by its image's negated hash."""
        for image, stop in self._spans:
            tokens[image.start : stop] = [~image.key] * len(tokens[image.start : stop])
        return tokens


class ImageEncoder:
    """Runs the vision tower between steps, and caches its output. Only rank 0 has a tower."""

    def __init__(self, tower: Tower | None, executor: Executor) -> None:
        self._tower, self._executor = tower, executor
        self._encoded: dict[int, torch.Tensor] = {}  # by the image's key

    def encode(self, images: Sequence[Image], stopped: Callable[[], bool]) -> bool:
        """Encode `images`, evicting other cached encodings. Return False if `stopped` fires."""
        assert self._tower
        keys = {image.key for image in images}
        self._encoded = {key: tokens for key, tokens in self._encoded.items() if key in keys}
        heartbeat = partial(self._executor.checkpoint, stopped)
        try:
            for image in images:
                if image.key not in self._encoded:
                    pixels = torch.from_numpy(np.require(image.pixels, np.float32, ["C", "W"]))
                    self._encoded[image.key] = self._tower(pixels, image.grid, heartbeat)
        except StoppedError:
            return False
        return True

    def embeddings(self, chunks: Sequence[Span], first_row: int) -> list[ImageEmbedding]:
        """Map the encoded images to rows of a step whose prefill chunks begin at `first_row`."""
        embeddings = []
        for span in chunks:
            rows = range(first_row, first_row + len(span.tokens))
            for top, size, key in span.images.places if span.images else ():
                values = self._encoded[key] if self._tower else None
                embeddings.append(ImageEmbedding(first_row + top, size, values, rows))
            first_row = rows.stop
        return embeddings


def _check(request: Request, plan: Plan) -> None:
    layout, end = plan.image_layout, 0
    if layout is None:
        raise UsageError(f"{plan.model} reads only text. Leave the images out.")
    if not plan.vision:
        raise UsageError("The model was loaded without its vision tower. Load it with vision=True.")
    for number, image in enumerate(request.images, 1):
        height, width = image.grid
        whole = all(size > 0 and size % layout.merge == 0 for size in image.grid)
        if not whole or image.pixels.shape != (height * width, layout.values):
            raise UsageError(
                f"Image {number} was not cut into the patches that {plan.model} takes.\n"
                "Use the preprocessor_config.json that belongs to this model."
            )
        pixels, most = height * width * layout.patch**2, plan.max_image_pixels
        if pixels > most:
            template = (
                "Image {number} has {pixels:,} pixels, and the plan has room for {most:,}.\n"
                "Scale it down, or raise {--max-image-pixels}."
            )
            raise UsageError(ErrorText(template, number=number, pixels=pixels, most=most))
        count, ordered = layout.tokens(image.grid), image.start >= end
        end = image.start + count
        if not ordered or tuple(request.prompt[image.start : end]) != (layout.token_id,) * count:
            raise UsageError(
                f"Image {number} needs {count} placeholder tokens of its own from index "
                f"{image.start}.\nUse the tokenizer and chat template that belong to this model."
            )
