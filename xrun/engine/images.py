"""What a prompt's images mean for the engine: checks, positions, and identity."""

import numpy as np
from numpy.typing import NDArray

from xrun.engine.request import Request
from xrun.errors import UsageError
from xrun.plan import Plan


class PromptImages:
    def __init__(self, request: Request, plan: Plan) -> None:
        _check(request, plan)
        self._spans = [(x, x.start + plan.image_tokens(x.grid)) for x in request.images]
        assert plan.image_layout
        length, places = len(request.prompt), [(x.start, x.grid) for x in request.images]
        self._positions = plan.image_layout.positions(length + 1, places)
        self.offset = int(self._positions[length, 0]) - length  # to a later token's position

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        later = np.arange(max(start, len(self._positions)), end, dtype=np.int32) + self.offset
        axes = self._positions.shape[1]
        return np.concatenate([self._positions[start:end], later[:, None].repeat(axes, 1)])

    def places(self, start: int, end: int) -> list[tuple[int, int, int]]:
        """Of the images among these tokens: the first row from `start`, the rows and the key."""
        among = ((x, stop) for x, stop in self._spans if x.start < end and start < stop)
        return [(image.start - start, stop - image.start, image.key) for image, stop in among]

    def keyed(self, tokens: list[int]) -> list[int]:
        """Placeholders are all alike, so each becomes a negative number that names its image."""
        for image, stop in self._spans:
            tokens[image.start : stop] = [~image.key] * len(tokens[image.start : stop])
        return tokens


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
