"""What a prompt's images mean for the engine: checks, positions, and identity."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xrun.engine.request import Image, Request
from xrun.errors import UsageError
from xrun.plan import Plan


class PromptImages:
    def __init__(self, request: Request, plan: Plan) -> None:
        _check(request, plan)
        self._spans = [(x, x.start + plan.image_tokens(x.grid)) for x in request.images]
        self._positions = None
        self.offset = 0  # from the index of a token after the prompt to its position
        if request.images and plan.image_layout:
            length, places = len(request.prompt), [(x.start, x.grid) for x in request.images]
            # One more, since the MTP head gives each row the position of the token after it.
            self._positions = plan.image_layout.positions(length + 1, places)
            self.offset = int(self._positions[length, 0]) - length

    def positions(self, start: int, end: int) -> NDArray[np.int32] | None:
        return None if self._positions is None else self._positions[start:end]

    def within(self, start: int, end: int) -> list[Image]:
        return [image for image, stop in self._spans if image.start < end and start < stop]

    def keyed(self, tokens: Sequence[int]) -> NDArray[np.int64]:
        """Placeholders are all alike, so each becomes a negative number that names its image."""
        keyed = np.array(tokens, np.int64)
        for image, stop in self._spans:
            keyed[image.start : stop] = ~image.key
        return keyed


def _check(request: Request, plan: Plan) -> None:
    if not request.images:
        return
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
        if (pixels := height * width * layout.patch**2) > plan.max_image_pixels:
            raise UsageError(
                f"Image {number} has {pixels:,} pixels, and the plan has room for "
                f"{plan.max_image_pixels:,}.\nScale it down, or raise --max-image-pixels."
            )
        count, ordered = layout.tokens(image.grid), image.start >= end
        end = image.start + count
        if not ordered or tuple(request.prompt[image.start : end]) != (layout.token_id,) * count:
            raise UsageError(
                f"Image {number} needs {count} placeholder tokens of its own from index "
                f"{image.start}.\nUse the tokenizer and chat template that belong to this model."
            )
